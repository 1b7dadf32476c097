"""Bash reads a shell snippet, with its loops, globs and redirections, and hands each program's call to the test."""

import argparse
import contextlib
import re
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

from tests.docs import flags
from tests.docs.pages import ROOT

# These run as they are. Nothing else is on the PATH.
UTILITIES = ["cat", "cp", "head", "ls", "mkdir", "mv", "tail"]
SLURM = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_NNODES": "2", "SLURM_JOB_ID": "1"}
PRELUDE = r"""
set -euo pipefail
exec 3>&1 4<&0 >/dev/null </dev/null
hand_back() { printf '%s\0' "$PWD" "$@" >&3; echo >&3; IFS= read -r -d '' out <&4; printf %s "$out"; }
"""


def run_script(script, programs):
    """`programs` holds a function for each name, which takes the arguments and may return what it prints."""
    functions = "".join(f'{name}() {{ hand_back {name} "$@"; }}\n' for name in programs)
    with tempfile.TemporaryDirectory() as path:
        for name in UTILITIES:
            Path(path, name).symlink_to(shutil.which(name))
        command = [shutil.which("bash"), "--norc", "-c", PRELUDE + functions + script]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, env={"PATH": path, **SLURM}, text=True, **pipes) as bash:
            for call in bash.stdout:
                folder, name, *arguments = call.split("\0")[:-1]
                with contextlib.chdir(folder):
                    print(programs[name](arguments) or "", end="\0", file=bash.stdin, flush=True)
            errors = bash.stderr.read()
    assert (bash.returncode, errors) == (0, ""), f"bash failed, or a program has no rule here: {errors}"


def parse(arguments, switches=(), options=()):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in switches:
        parser.add_argument(flag, action="store_true")
    for flag in options:
        parser.add_argument(flag)
    words = parser.parse_known_args(arguments)[1]
    assert not [word for word in words if word.startswith("-")], f"no rule knows a flag among {words}"
    return words


class Programs:
    """The rules for all programs but vcore. `home` is the folder in the checkout that `.` means."""

    def __init__(self, home, vcore, pip_install):
        self.home, self.vcore, self.pip_install = home, vcore, pip_install

    def by_name(self):
        rules = {name: getattr(self, name) for name in ("vcore", "pip", "pytest", "python", "torchrun", "scontrol")}
        linters = {name: self.linter(name) for name in ("ruff", "mypy", "lint-imports")}
        return rules | linters | {"python3": self.python, "srun": lambda words: rules[words[0]](words[1:])}

    def folder(self, name):
        """One that a snippet has made, or else the checkout's."""
        return Path(name).resolve() if Path(name, "pyproject.toml").exists() else self.home / name

    def pip(self, arguments):
        """Folders and their extras must exist. A plugin that vcore-all lacks is installed; nothing is downloaded."""
        verb, *targets = parse(arguments, ["-e", "--no-deps", "--upgrade"], ["-w", "--index-url"])
        assert verb in ("install", "wheel") and targets
        for target in targets:
            name, _, extras = target.removesuffix("]").partition("[")
            if name.startswith("git+") or (re.fullmatch(r"\w[\w-]*([=>]=[\w.]+)?", name) and name != "core"):
                assert not name.startswith("vcore"), "vcore's packages are not on PyPI"
                continue
            folder = self.folder(name)
            project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
            assert set(filter(None, extras.split(","))) <= project.get("optional-dependencies", {}).keys()
            if verb == "install" and folder not in (ROOT, ROOT / "core", *ROOT.glob("plugins/*")):
                self.pip_install(folder)

    def pytest(self, arguments):
        """There must be tests to find. CI runs them, and those of each kind of new plugin."""
        for name in parse(arguments, ["-q", "-x"], ["-n", "-m", "-k"]) or ["tests"]:
            assert self.folder(name).is_file() or any(self.folder(name).rglob("test_*.py")), f"no tests in {name}"

    def linter(self, name):
        def check(arguments):
            lines = [line.removesuffix(" &") for line in (ROOT / ".ci/run").read_text().splitlines()]
            assert " ".join([name, *arguments]) in lines, "CI does not run this command"

        return check

    def python(self, arguments):
        match arguments:
            case ["-m", "venv", folder]:
                Path(folder, "bin").mkdir(parents=True, exist_ok=True)
                Path(folder, "bin/activate").touch()
            case ["-m", "benchmarks", *rest]:
                from benchmarks.__main__ import SUITES

                assert set(parse(rest, ["--overwrite"], flags.benchmark_flags() - {"--overwrite", "--help"})) <= {
                    *SUITES
                }
            case ["-m", "benchmarks.tables", *rest]:  # test_tables.py runs it on a copy of the page.
                assert all(name.endswith(".json") for name in parse(rest))
            case ["-m", "vcore" | "pip" | "pytest" as name, *rest]:
                return getattr(self, name)(rest)
            case _:
                raise AssertionError(f"no rule for python {arguments}")
        return None

    def torchrun(self, arguments):
        """Its own parser reads the flags, and vcore's command is checked for that many ranks."""
        from torch.distributed.run import parse_args

        given = parse_args(arguments)
        assert given.module and given.training_script == "vcore", "only `-m vcore` has a rule"
        ranks = int(given.nnodes) * int(given.nproc_per_node)
        return self.vcore([*given.training_script_args, "--num-gpus", str(ranks)])

    def scontrol(self, arguments):
        assert arguments == ["show", "hostnames", SLURM["SLURM_JOB_NODELIST"]]
        return "node1\nnode2\n"
