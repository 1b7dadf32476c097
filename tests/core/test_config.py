import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import picture
from vcore import VcoreError
from vcore.cli.config import gather


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "a.yaml"

    def read(text, **flags):
        file.write_text(text, "utf-8")
        return gather([file], flags, [])

    return read


def test_yaml_values_stay_as_they_were_typed(read):
    values = read("prompt: yes\nseed: 0123\nnegative_prompt:\nfps:\nstages:\n  mine:\n")
    assert values == {"prompt": "yes", "seed": "0123", "negative_prompt": "", "fps": None, "stages": {"mine": {}}}


def test_a_hash_that_cuts_a_prompt_gets_a_warning(read, caplog):
    assert read("prompt: a ball  # the first\n") == {"prompt": "a ball"} and not caplog.text
    assert read("prompt: the #1 ball\n") == {"prompt": "the"} and "in quotes" in caplog.text


def test_a_later_config_adds_to_an_earlier_one_and_names_files_beside_itself(tmp_path):
    (tmp_path / "a.yaml").write_text("steps: 6\nseed: 1\nattention:\n  strategy: b.json\n")
    (tmp_path / "b.json").write_text('{"seed": 2, "steps": null}')
    values = gather([tmp_path / "a.yaml", tmp_path / "b.json"], {}, [])
    assert values == {"num_inference_steps": "6", "seed": 2, "attention_options": {"strategy": f"{tmp_path}/b.json"}}


def test_a_prompt_on_the_command_line_replaces_the_configs(read):
    assert read("prompts: a.txt\n", prompt="a ball") == {"prompt": "a ball"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is given twice"),
        ("steps: 1\nnum-inference-steps: 2\n", "num_inference_steps twice"),
        ("attention.sparsity: 1\nattention_options:\n  sparsity: 0\n", "attention_options.sparsity twice"),
        ("teacache.threshold: 1\nteacache: false\n", "both teacache=false and teacache.threshold"),
        ("seed: 1\nattention:\n\tsparsity: 1\n", "a.yaml, line 3: not valid YAML"),
        ('seed: 1\nprompt: "a ball\nfps: 8', "a.yaml, lines 2 to 3: not valid YAML"),
        ("a: &a [*a]\n", "not valid YAML"),
        (
            "a: &a [1, 1]\n"
            + "".join(f"{'a' * (n + 1)}: &{'a' * (n + 1)} [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 40)),
            "limit",
        ),
        ("generator: {model_path: a}\nrequest: {prompt: b}", "at the top level"),
        ("version: 2\n", "reads version 1"),
    ],
)
def test_a_bad_config_is_refused(read, text, message):
    with pytest.raises(VcoreError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.json", '{"a":' * 1200 + "1" + "}" * 1200), ("a.toml", "seed = " + "1" * 5000)],
    ids=["deep", "long"],
)
def test_a_config_past_pythons_limits_gets_a_plain_error(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(VcoreError, match=name):
        gather([tmp_path / name], {}, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"seed": 1, "seed": 2}'),
        ("a.json", '{"model": {"seed": 1, "seed": 2}}'),
        ("a.toml", '"model.seed" = 1\n[model]\nseed = 2'),
    ],
)
def test_a_key_with_two_values_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(VcoreError, match=f"{name}.* gives .*seed twice, as 1 and 2"):
        gather([tmp_path / name], {}, [])


@pytest.mark.parametrize("pair", [["a.b=1", 'a={"b": 2}'], ['a={"b": 1, "b": 2}'], ["lora=a", "lora_path=b"]])
def test_set_gives_a_setting_once(pair):
    with pytest.raises(VcoreError, match=r"--set gives .* twice"):
        gather([], {}, pair)


@given(
    st.permutations(["teacache=true", "teacache.threshold=1", 'stages=["a", "b"]', "stages.b.c=2", "fps=3", "fps=3"])
)
def test_settings_that_agree_all_count_in_any_order(assignments):
    values = gather([], {}, assignments)
    assert values == {"teacache": {"threshold": "1"}, "stages": {"a": {}, "b": {"c": "2"}}, "fps": "3"}
    assert list(values["stages"]) == ["a", "b"]


@given(st.text("ab:-[]{}&*#'\"!|>?,.\n 0"))
def test_any_text_gives_settings_or_a_plain_error(read, text):
    try:
        assert all(isinstance(name, str) for name in read(text))
    except VcoreError as error:
        assert "a.yaml" in str(error)


def test_a_blank_misspelt_name_is_noticed_and_an_image_is_found_beside_the_config(cli, tiny):
    Path("set").mkdir()
    picture(40, 80).save("set/first.png")
    Path("set/a.yaml").write_text("prompt: a ball\nimage: first.png\nheight: 64\nseed:\n")
    plan = json.loads(cli("run", "-m", tiny("i2v"), "--config", "set/a.yaml", "--dry-run")[1])
    assert (plan["height"], plan["width"]) == (64, 128)
    Path("set/a.yaml").write_text("prompt: a ball\nsead:\n")
    assert "Did you mean 'seed'" in cli("run", "-m", tiny(), "--config", "set/a.yaml")[2]
