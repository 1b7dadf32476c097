import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import SMALL_FLAGS
from tests.parallel import work
from tests.parallel.ranks import free_port, on_ranks, start
from tests.train import runs
from vcore.cli.launch import _cause
from vcore.cli.ranks import _end_with_launcher
from vcore_train.trainer import _stop_requests

FAILING = """
    from vcore import parallel
    from vcore.commands import on_ranks
    from vcore.errors import VcoreError
    import os, time

    def fail(how: str):
        def work(world):
            if parallel.rank() == 0:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # As when it waits for a GPU.
                time.sleep(600)
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise VcoreError(f"only here: {how}")

        on_ranks(work, 2, "cpu")

    import signal
    vcore_commands = hookimpl(lambda: [Component("fail", "failing:fail")])
"""


def test_num_gpus_shares_out_a_prompts_file_and_the_first_rank_reports(tiny, tmp_path, cli):
    (tmp_path / "prompts.txt").write_text("a ball\na cube\na diamond\n")
    command = [
        "run",
        "--prompts",
        tmp_path / "prompts.txt",
        "-m",
        tiny(),
        *SMALL_FLAGS,
        "--seed",
        1,
        "--format",
        "gif",
        "-o",
    ]
    assert on_ranks(2, work.command, *command, tmp_path / "two", check=False) == [0, 0]
    assert cli(*command, tmp_path / "one")[0] == 0
    videos = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("one", "two")]
    assert len(videos[0]) == 3 and videos[0] == videos[1]


def test_num_gpus_starts_ranks_that_make_one_video(tiny, tmp_path):
    prompt = "a ball for $$ ${local_rank}"
    command = [sys.executable, "-m", "vcore", "run", prompt, "-m", tiny(), *SMALL_FLAGS, "--num-gpus", 2, "-o", "a.mp4"]
    done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("a.mp4") == done.stderr.count("ranks: 2 take a CFG branch each") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"] and prompt.encode() in (
        tmp_path / "a.mp4"
    ).read_bytes()


def test_one_ranks_error_ends_all_and_is_the_one_shown(install, cli, tmp_path, monkeypatch):
    install("failing", FAILING)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.delattr(signal, "SIGHUP")  # As on Windows.
    assert cli("fail", "a bad file")[::2] == (1, "error: rank 1: only here: a bad file\n")
    assert not logging.getLogger("torch.distributed.elastic.agent.server.api").isEnabledFor(logging.ERROR)


SAVING = """
    import signal, time
    from pathlib import Path
    from vcore.commands import on_ranks
    from vcore.errors import VcoreError

    def save():
        def work(world):
            received = []
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda number, frame: received.append(number))
            Path(f"ready-{world.rank}").touch()
            while not received:
                time.sleep(0.01)
            time.sleep(1)
            Path(f"saved-{world.rank}").write_text(str(received[0]))
            world.collect(None)
            if world.first and received[0] == signal.SIGTERM:
                raise VcoreError("the disk is full")
            raise SystemExit(128 + received[0])

        on_ranks(work, 2, "cpu")

    vcore_commands = hookimpl(lambda: [Component("save", "saving:save")])
"""


@pytest.mark.parametrize(
    ("number", "code", "said"),
    [(signal.SIGHUP, 129, ""), (signal.SIGINT, 130, ""), (signal.SIGTERM, 1, "error: rank 0: the disk is full\n")],
)
def test_the_launcher_passes_a_signal_on_and_waits_for_its_ranks_to_save(install, tmp_path, number, code, said):
    install("saving", SAVING)
    launcher = start(work.launcher, tmp_path, {"PYTHONPATH": str(tmp_path / "site")}, number, "vcore.cli", "save")
    while len(list(tmp_path.glob("ready-*"))) < 2:
        assert launcher.is_alive(), (tmp_path / "stderr").read_text()
        time.sleep(0.05)
    os.kill(launcher.pid, number)
    launcher.join(120)
    assert [path.read_text() for path in tmp_path.glob("saved-*")] == [str(int(number))] * 2
    assert (launcher.exitcode, (tmp_path / "stderr").read_text()) == (code, said)


@pytest.mark.parametrize(
    ("code", "message"), [(-9, "SIGKILL. The machine may"), (-40, "by signal 40"), (0xC0000005, "code 0xC0000005")]
)
def test_a_rank_that_dies_without_a_word_is_named(tmp_path, code, message):
    cause = str(_cause(tmp_path, {0: 1, 1: code}))
    assert cause.startswith("rank 1 ") and message in cause


def test_a_rank_stops_without_its_launcher_and_at_once_on_a_second_ctrl_c():
    with _stop_requests(launched=True) as received:
        _end_with_launcher(-1)
    assert received == [signal.SIGTERM]
    with pytest.raises(KeyboardInterrupt), _stop_requests(launched=True):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)


def children(process):
    return [
        int(pid) for file in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in file.read_text().split()
    ]


def test_two_nodes_train_together_and_a_restart_resumes_after_a_rank_is_killed(tiny, tmp_path):
    options = {"batch_size": 2, "checkpoints": {"every": 2}, "resume": "latest"}
    config, out = runs.write_config(tiny(), tmp_path, **options), tmp_path / "out"

    def nodes(steps):
        shared = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
        torchrun = [
            tmp_path,
            {"GLOO_SOCKET_IFNAME": "lo"},
            signal.SIGINT,
            "torch.distributed.run",
            *shared,
            "--local-addr",
            "127.0.0.1",
        ]
        commands = [
            [*torchrun, "--node-rank", node, "-m", "vcore", "train", config, f"steps={steps}"] for node in (0, 1)
        ]
        return [start(work.launcher, *command) for command in commands]

    def codes(seconds):
        return [launcher.join(seconds) or launcher.exitcode for launcher in launchers]

    launchers = nodes(100_000)
    try:
        while not any(out.glob("checkpoints/step-*")):
            assert all(launcher.is_alive() for launcher in launchers), (tmp_path / "stderr").read_text()
            time.sleep(0.05)
        os.kill(*children(launchers[1]), signal.SIGKILL)
        assert all(codes(60))
        saved = max(int(path.name[5:]) for path in out.glob("checkpoints/step-*"))
        before = runs.metrics(out)[:saved]
        launchers = nodes(saved + 2)
        assert codes(120) == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert runs.metrics(out)[:saved] == before and len(runs.metrics(out)) == saved + 2
    alone, together = (
        runs.weights(runs.train(tiny(), tmp_path, output=tmp_path / "one", steps=saved + 2, **options)),
        runs.weights(out / "export"),
    )
    assert sum((together[name] - alone[name]).square().sum() for name in alone) < 1e-6
