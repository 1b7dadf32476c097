"""Real processes, which are killed."""

import sqlite3

import psutil
import pytest

from benchmarks.serve_load import crowd, is_right, worker
from benchmarks.servers import postgres, postgres_programs, server, until

SLOW = {"num_inference_steps": 30, "pause": 0.1}


def test_no_job_is_lost_to_a_kill_or_to_a_job_that_kills_and_sigterm_drains(model, tmp_path):
    flags = "-m", model, "--device", "cpu", "--data", tmp_path
    with server(*flags, site=model.parent) as (process, api):
        ids = [api.wait(api.submit(seed=0))["id"], api.submit(seed=1, **SLOW)]
        killer = api.submit(mishap="death")
        ids += [api.submit(seed=2, **SLOW), api.submit(seed=3)]
        api.wait(ids[1], ("in_progress",))
        [child] = psutil.Process(process.pid).children()
        process.kill()
        until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    with sqlite3.connect(tmp_path / "jobs.sqlite") as db:  # Spares starting two more workers.
        db.execute("UPDATE vcore_jobs SET attempts = 2 WHERE id = ?", [killer])
    with server(*flags, site=model.parent) as (process, api):
        api.wait(ids[2], ("in_progress",))
        assert all(is_right(api, ids[seed], seed) for seed in (0, 1))
        assert [api.video(id)["attempts"] for id in ids] == [1, 2, 1, 0]
        assert api.video(killer)["error"]["code"] == "worker_lost"
        process.terminate()
        with pytest.raises(OSError, match="503"):
            until(lambda: not api.json("/health"))
        with pytest.raises(OSError, match="503"):
            api.submit()
        assert process.wait(120) == 0
    assert [len(list(tmp_path.glob(f"videos/{id}/*/video.mp4"))) for id in ids] == [1, 1, 1, 0]


@pytest.mark.skipif(not postgres_programs(), reason="needs PostgreSQL")
def test_workers_share_postgresql_and_one_is_killed(start, model, tmp_path):
    """The other has two ranks, which also cancel and drain together."""
    with postgres() as database:
        api = start(worker=False, database=database, storage=str(tmp_path / "shared"))
        flags = "--database", database, "--storage", tmp_path / "shared", "--data", tmp_path / "workers"
        with worker(model, *flags) as victim, worker(model, *flags, "--num-gpus", 2) as ranks:
            found = crowd(api, victim, 12, 4)
            assert found["right"] == len(list(tmp_path.glob("shared/*/*/video.mp4"))) == 12 and found["repeated"]
            api.wait(endless := api.submit(num_inference_steps=1000, pause=0.5), ("in_progress",))
            api.openai.videos.delete(endless)
            api.wait(id := api.submit(seed=5, num_inference_steps=10, pause=0.1), ("in_progress",))
            ranks.terminate()
            assert ranks.wait(120) == 0
        assert api.video(id)["status"] == "completed" and is_right(api, id, 5)
        start(worker=False, data=tmp_path / "other")  # Stops that server before its database.
