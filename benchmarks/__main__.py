"""Measures vcore beside its peers, prints the tables and writes them as JSON: `python -m benchmarks`."""

import argparse
import dataclasses
import gc
import importlib
import json
import os
import platform
import tempfile
import time
import traceback
from importlib import metadata
from pathlib import Path

from vcore.files import atomic_write, check_writable

# Each is a module with `measure(bench)`. Those that need the whole GPU come first, while this process holds none.
SUITES = {
    "startup": "cuda",
    "serve": "cuda",
    "memory": "cuda",
    "scaling": "cuda",
    "one_rank": "cuda",
    "h3_lora": "cuda",
    "wan_dmd2": "cuda",
    "stepvideo": "cuda",
    "fasth3": "cuda",
    "minimax": "cuda",
    "ltx2": "cuda",
    "hunyuan": "cuda",
    "wan14b": "cuda",
    "a14b": "cuda",
    "lora_switch": "cuda",
    "tasks": "cuda",
    "matrix": "cuda",
    "wan5b": "cuda",
    "causal": "cuda",
    "training_capped": "cuda",
    "training_vsa": "cuda",
    "training_lora": "cuda",
    "training": "cuda",
    "parallel": "cuda",
    "matdiff": "cuda",
    "dit": "cuda",
    "decode": "cuda",
    "encode": "cuda",
    "vsa": "cuda",
    "sta": "cuda",
    "sage": "cuda",
    "fastwan": "cuda",
    "lossy": "cuda",
    "learning": "cuda",
    "learning_causal": "cuda",
    "learning_toys": "cpu",
    "demo": "cpu",
    "serve_load": "cpu",
}
PACKAGES = ("vcore-engine", "torch", "triton", "diffusers", "transformers")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; by default all that can run"
    )
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--overwrite", action="store_true", help="replace the JSON file")
    parser.add_argument("--checkpoint", type=Path, help="a Wan2.1 1.3B folder; a random one (18 GB) is made if absent")
    parser.add_argument("--pictures", type=Path, help="a folder for the frames that the docs show, which are replaced")
    arguments = parser.parse_args()
    import torch  # Here, so that `benchmarks.tables` can read SUITES without it.

    from benchmarks.harness import Bench

    gpu = torch.cuda.is_available()
    usable = [name for name, device in SUITES.items() if gpu or device == "cpu"]
    if unusable := set(arguments.suites) - set(usable):
        parser.error(f"cannot run {', '.join(sorted(unusable))} here; choose from {', '.join(usable)}")
    check_writable(arguments.json, arguments.overwrite)

    report = {
        "version": 1,
        "card": torch.cuda.get_device_name() if gpu else None,
        "cpu": {"machine": platform.machine(), "cores": os.cpu_count()},
        "versions": {"python": platform.python_version(), **{name: metadata.version(name) for name in PACKAGES}},
        "suites": {},
        "seconds": {},
        "failed": [],
    }
    print(json.dumps({key: report[key] for key in ("card", "cpu", "versions")}))
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        bench = Bench(Path(scratch), arguments.checkpoint, arguments.pictures)
        for number, suite in enumerate(name for name in usable if name in (arguments.suites or usable)):
            rows, start = [], time.perf_counter()
            print(f"\n## {suite}\n\n| Measure | vcore | Peer | Ratio | Target |\n|---|---|---|---|---|")
            try:
                for row in importlib.import_module(f"benchmarks.{suite}").measure(bench):
                    rows.append(row)
                    print("| " + " | ".join(row.cells()) + " |", flush=True)
            except (Exception, SystemExit):  # The other suites' figures are still worth having.
                traceback.print_exc()
                report["failed"].append(suite)
            report["seconds"][suite] = round(time.perf_counter() - start)
            gc.collect()
            torch.cuda.empty_cache()
            report["suites"][suite] = [{**dataclasses.asdict(row), "ratio": row.ratio, "met": row.met} for row in rows]
            with atomic_write(arguments.json, arguments.overwrite or number > 0) as partial:
                partial.write_text(json.dumps(report, indent=2))
    raise SystemExit(bool(report["failed"]))


if __name__ == "__main__":
    main()
