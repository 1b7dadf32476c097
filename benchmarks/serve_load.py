"""`vcore serve` under load, with a model that costs nothing: a killed worker, many jobs, and a large gallery."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from subprocess import Popen

import numpy as np
import psutil

from benchmarks import swatch
from benchmarks.harness import Bench, Row
from benchmarks.servers import Api, kill, postgres, read_video, running, server, until
from vcore_serve.jobs import Jobs, jobs, new_id
from vcore_serve.settings import Settings


def is_right(api: Api, id: str, seed: int) -> bool:
    if api.wait(id, every=0.25)["status"] != "completed":
        return False
    frames, settings = read_video(api.content(id))
    return settings["seed"] == seed and int(np.abs(frames - np.array(swatch.colour_of(seed))).max()) < 15


def worker(model: Path, *flags: object) -> AbstractContextManager[Popen[str]]:
    return running("worker", "-m", model, "--device", "cpu", "--worker-timeout", 3, *flags, site=model.parent)


def crowd(api: Api, victim: Popen[str], count: int, clients: int) -> dict[str, int]:
    """Two workers take `count` jobs, and one is killed in the middle of a job, about half way."""
    with ThreadPoolExecutor(clients) as pool:
        until(lambda: api.workers() == 2)
        # These two hold both workers when one is killed.
        slow = {seed: {"num_inference_steps": 20, "pause": 0.1} for seed in (count // 2, count // 2 + 1)}

        def client(seed: int) -> bool:
            ids[seed] = api.submit(seed=seed, **slow.get(seed, {}))
            return is_right(api, ids[seed], seed)

        ids: dict[int, str] = {}
        verdicts = pool.map(client, range(count))
        until(lambda: all(seed in ids for seed in slow) and any(api.video(ids[seed])["progress"] for seed in slow))
        until(lambda: all(api.video(ids[seed])["status"] != "queued" for seed in slow))
        kill(victim)
        right = sum(verdicts)
        return {"right": right, "repeated": sum(api.video(id)["attempts"] > 1 for id in ids.values())}


def memory_of(process: psutil.Process) -> float:
    return process.memory_info().rss / 2**20


def page_seconds(api: Api, query: str = "") -> float:
    def once() -> float:
        start = time.perf_counter()
        assert len(api.json(f"/v1/videos?limit=24{query}")["data"]) == 24
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(100))


def fill(data: Path, total: int) -> list[str]:
    """Copy a finished job's row until there are that many."""
    store = Jobs(Settings(data=data))
    [job], present = store.page(None, 1, True), sum(store.totals()[0].values())
    rows = [{**job._asdict(), "number": None, "id": new_id()} for _ in range(total - present)]
    with store.engine.begin() as db:
        db.execute(jobs.insert(), rows)
    store.close()
    return [row["id"] for row in rows]


def measure(bench: Bench) -> Iterator[Row]:
    model = swatch.install(site := (folder := bench.scratch / "serve-load") / "site")
    common = ["-m", model, "--device", "cpu"]
    with postgres() as database:
        flags = ["--database", database, "--storage", folder / "shared", "--data"]
        with (
            server(*common, "--no-worker", *flags, folder / "front", site=site) as (_, api),
            worker(model, *flags, folder / "first") as victim,
            worker(model, *flags, folder / "second"),
        ):
            found = crowd(api, victim, 200, 20)
    results = len(list((folder / "shared").glob("*/*/video.mp4")))
    yield Row("Of 200 jobs from 20 clients, those without the video of their seed", "", 200 - found["right"], limit=0)
    yield Row("Results beyond one for each job", "", results - 200, limit=0)
    yield Row("Jobs that were started again, after one of two workers was killed", "", found["repeated"])

    with server(*common, "--data", folder / "alone", site=site) as (process, api), ThreadPoolExecutor(8) as pool:

        def make(count: int) -> None:
            assert all(pool.map(lambda seed: is_right(api, api.submit(seed=seed), seed), range(count)))

        make(100)
        few, both = page_seconds(api), [parent := psutil.Process(process.pid), *parent.children()]
        # The first rows still show caches and pools of connections filling.
        for more, words in ((400, "500 jobs, beside 100"), (1000, "1,500 jobs, beside 500")):
            before = list(map(memory_of, both))
            make(more)
            for name, each, earlier in zip(("server", "worker"), both, before, strict=True):
                target = 0.98 if more == 1000 else None
                yield Row(f"The {name}'s memory after {words}", "MiB", memory_of(each), earlier, target)
        ids = fill(folder / "alone", 10_000)
        for name, query in (("first", ""), ("middle", f"&after={ids[4000]}")):
            many = page_seconds(api, query)
            yield Row(f"The gallery's {name} page with 10,000 videos, beside 100", "ms", 1e3 * many, 1e3 * few, 0.8)
