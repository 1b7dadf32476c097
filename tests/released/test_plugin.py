"""`model-plugin` is what the released `vcore new-plugin --kind model` wrote. It has a denoising loop of its own."""

import runpy
from pathlib import Path

PLUGIN = Path(__file__).with_name("model-plugin")


def test_it_passes_its_own_test(pip_install, tmp_path):
    pip_install(PLUGIN)
    runpy.run_path(str(PLUGIN / "tests/test_released_model.py"))["test_it_conforms"](tmp_path)
