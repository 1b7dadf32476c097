"""CI also installs each kind with pip, lints it, runs its tests and follows its README."""

import ast
import importlib
import tomllib
from pathlib import Path
from typing import get_args

import pytest

from vcore_scaffold import command


@pytest.mark.parametrize(
    ("folder", "kind", "package", "name"),
    [
        ("deep/er/blur/", "stage", "blur", "blur"),
        ("My Cool_Plugin v1.2", "model", "my-cool-plugin-v1-2", "my-cool-plugin-v1-2"),
        ('Café "Straße" $x\n', "method", "cafe-strasse-x", "cafe-strasse-x"),
        ("vcore-attn-near", "attention", "vcore-attn-near", "near"),
        ("3d", "attention", "vcore-3d", "3d"),
        ("class", "validator", "vcore-class", "class"),
        ("json", "stage", "vcore-json", "json"),
        ("pillow", "stage", "vcore-pillow", "pillow"),
        ("yaml", "stage", "vcore-yaml", "yaml"),
        ("dense", "stage", "dense", "dense"),
    ],
)
def test_names_come_from_the_folder(cli, folder, kind, package, name):
    assert cli("new-plugin", folder, "--kind", kind)[0] == 0
    project, module = tomllib.loads(Path(folder, "pyproject.toml").read_text())["project"], package.replace("-", "_")
    assert (project["name"], project["entry-points"]) == (package, {"vcore": {package: module}})
    assert f'name="{name}"' in Path(folder, "src", module, "__init__.py").read_text()
    assert all(ast.parse(file.read_text()).body for file in Path(folder).rglob("*.py"))


@pytest.mark.parametrize(
    ("folder", "kind", "message"),
    [
        ("dense", "attention", "vcore-engine has the attention backend 'dense'"),
        ("vcore-attn-STA", "attention", "vcore-attn-sta has the attention backend 'sta'"),
        ("wan", "model", "vcore-wan has the model 'wan'"),
        ("finetune", "method", "vcore-train has the training method"),
        ("VCore", "stage", "vcore is one of vcore's own packages"),
        ("vcore_all", "stage", "vcore-all is one of vcore's own packages"),
        ("new/插件", "stage", "ASCII letters"),
        ("._-", "stage", "ASCII letters"),
        ("x" * 41, "stage", "1 to 40"),
        ("", "stage", "needs a name"),
        ("euler", "sampler", "vcore-engine has the sampler 'euler'"),
        ("apg", "guidance", "vcore-engine has the guidance 'apg'"),
        ("teacache", "cache", "vcore-cache has the step cache 'teacache'"),
        ("fp8", "quantiser", "vcore-quant has the transform 'fp8'"),
        ("wan", "sound-model", "vcore-wan has the model 'wan'"),
        ("blur", "filter", "'model', 'sound-model', 'attention'"),
    ],
)
def test_a_name_that_cannot_work_is_refused(cli, folder, kind, message):
    code, _, said = cli("new-plugin", folder, "--kind", kind)
    assert code and message in said
    assert not any(Path().iterdir())


@pytest.mark.parametrize("kind", get_args(command.Kind))
def test_a_new_plugin_imports_only_public_names(cli, kind):
    assert cli("new-plugin", "sample", "--kind", kind)[0] == 0
    nodes = [node for file in Path("sample").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("vcore")]
    taken = {(node.module, alias.name) for node in imports for alias in node.names}
    assert taken and not {(module, x) for module, x in taken if x not in importlib.import_module(module).__all__}


def test_the_current_folder_is_filled_and_its_hidden_files_stay(cli):
    Path(".git").mkdir()
    assert cli("new-plugin", ".", "--kind", "stage")[0] == 0
    assert {path.name for path in Path().iterdir()} == {".git", "README.md", "pyproject.toml", "src", "tests"}


@pytest.mark.parametrize(
    ("folder", "message"),
    [("mine", "such as README.md"), ("mine/README.md", "Not a dir"), ("mine/README.md/in", "cannot")],
)
def test_nothing_is_written_over(cli, folder, message):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("mine")
    code, _, said = cli("new-plugin", folder, "--kind", "stage")
    assert code == 1 and message in said
    assert [file.read_text() for file in Path().glob("*/*")] == ["mine"]


@pytest.mark.parametrize("folder", [".", "new"])
def test_a_failure_leaves_nothing(cli, monkeypatch, folder):
    monkeypatch.setattr(command, "_render", lambda *_: {"file": "", "file/within": ""})
    assert "cannot write" in cli("new-plugin", folder, "--kind", "stage")[2]
    assert not any(Path().iterdir())
