import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 163), (86, 99), (89, 99), (120, 99)])
def test_the_triton_kernels_compile_within_a_cards_shared_memory(capability, kibibytes):
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    exact = {"_forward", "_query_gradient", "_key_gradients", "_key_lists", "_pool", "_top"}
    int8 = {"_extremes", "_statistics", "_rotate_and_round", "_round_values", "_restore_means", "_attend"}
    assert set(shared) == exact | int8 | {"_attend_to_cache", "_merge"}
    assert max(shared.values()) <= kibibytes << 10
