"""Whatever stops a run, its steps are saved if they can be, and the user gets one message."""

import errno
import io
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.train import runs
from vcore_train import checkpoints

resource = pytest.importorskip("resource")
FULL = Path("/dev/full")
needs_a_full_device = pytest.mark.skipif(not FULL.exists(), reason="needs /dev/full")


def saved_steps(tmp_path):
    return [checkpoints.read(path).step for path in checkpoints.saved_in(tmp_path / "out/checkpoints")]


@contextmanager
def files_up_to(size):
    """Longer writes fail, as on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize(("handler", "code", "step"), [(signal.SIG_DFL, 129, 1), (signal.SIG_IGN, 0, 3)])
def test_sighup_saves_and_stops_unless_nohup_ignores_it(tiny, tmp_path, monkeypatch, cli, handler, code, step):
    runs.after_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGHUP))
    usual = signal.signal(signal.SIGHUP, handler)
    try:
        assert cli("train", runs.write_config(tiny(), tmp_path, steps=3))[0] == code
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert saved_steps(tmp_path) == [step]


def test_training_needs_no_sighup(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")
    assert (runs.train(tiny(), tmp_path) / "vcore.json").exists()


@pytest.mark.parametrize(("ctrl_c", "code"), [(False, 141), (True, 130)])
def test_a_closed_pipe_saves_and_stops(tiny, tmp_path, monkeypatch, cli, ctrl_c, code):
    reader, writer = os.pipe()
    os.close(reader)
    runs.after_step(monkeypatch, 1, lambda _: ctrl_c and signal.raise_signal(signal.SIGINT))
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        assert cli("train", runs.write_config(tiny(), tmp_path, steps=3))[0] == code
    assert saved_steps(tmp_path) == [1]


def test_a_run_that_ignores_sighup_outlives_its_terminal(tiny, tmp_path, monkeypatch):
    class Gone(io.StringIO):
        def write(self, text):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(sys, "stderr", Gone())
    runs.train(tiny(), tmp_path, steps=3)
    assert saved_steps(tmp_path) == [3]


def test_ranks_save_when_their_launcher_is_hung_up_on_and_its_pipe_closes(tiny, tmp_path):
    config = runs.write_config(tiny(), tmp_path, steps=100_000, batch_size=2, checkpoints={"every": 0})
    command = [sys.executable, "-m", "vcore", "train", config, "--num-gpus", "2"]
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    signal.signal(signal.SIGHUP, usual)
    try:
        while not (tmp_path / "out/metrics.jsonl").exists():
            assert launcher.poll() is None, launcher.stdout.read()
            time.sleep(0.05)
        launcher.send_signal(signal.SIGHUP)
        launcher.stdout.close()
        assert launcher.wait(120) in (129, 141)
    finally:
        launcher.terminate()
    assert saved_steps(tmp_path) == [len(runs.metrics(tmp_path / "out"))]


@needs_a_full_device
def test_a_full_disk_behind_stderr_saves_and_stops(tiny, tmp_path, monkeypatch, cli):
    config = runs.write_config(tiny(), tmp_path, steps=3)
    with FULL.open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", full)
        assert cli("train", config)[0] == 1
    assert saved_steps(tmp_path) == [1]


@needs_a_full_device
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("name", ["metrics.jsonl", "tensorboard/events.*"])
def test_a_log_on_a_full_disk_saves_and_stops(tiny, tmp_path, monkeypatch, cli, name):
    def fill(_):
        [file] = (tmp_path / "out").glob(name)
        file.unlink()
        file.symlink_to(FULL)

    runs.after_step(monkeypatch, 2, fill)
    code, _, err = cli("train", runs.write_config(tiny(), tmp_path, steps=4, tensorboard=True))
    assert code == 1 and err.count("error:") == 1 and f"{name.split('/')[0]}: No space left on device" in err
    assert saved_steps(tmp_path)[0] >= 2


@pytest.mark.parametrize(
    ("overrides", "size", "place"), [(["steps=3"], 20_000, "checkpoints/step-000003"), ([], 20_000, "export")]
)
def test_a_full_disk_loses_no_checkpoint_or_export(tiny, tmp_path, cli, overrides, size, place):
    config, out = runs.write_config(tiny(), tmp_path, checkpoints={"keep": 1}, resume="latest"), tmp_path / "out"
    assert cli("train", config)[0] == 0
    before = runs.contents(out / "export")
    with files_up_to(size):
        code, _, err = cli("train", config, *overrides)
    assert code == 1 and err.endswith(f"error: cannot write {out / place}: File too large\n")
    assert saved_steps(tmp_path) == [2] and runs.contents(out / "export") == before and not any(out.rglob("*.partial"))


def test_overwriting_on_a_full_disk_keeps_the_earlier_run(tiny, tmp_path, cli):
    config, out = runs.write_config(tiny(), tmp_path), tmp_path / "out"
    assert cli("train", config)[0] == 0
    before = runs.contents(out)
    with files_up_to(100):
        code, _, err = cli("train", config, "--overwrite")
    assert (code, err.splitlines()[-1]) == (1, f"error: cannot write {out / 'resolved.yaml'}: File too large")
    assert "Traceback" not in err
    assert runs.contents(out) == before
