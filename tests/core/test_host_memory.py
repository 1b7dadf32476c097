import pytest

from vcore._engine.memory import GIB, host_room

V2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": 16 * GIB,
    "sys/fs/cgroup/job/memory.current": 15 * GIB,
    "sys/fs/cgroup/job/memory.stat": f"anon {10 * GIB}\ninactive_file {3 * GIB}\nactive_file {2 * GIB}\n",
}
V1 = {
    "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 5 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}\n",
}


@pytest.mark.parametrize(("files", "gib"), [({}, 100), (V2, 6), (V1, 4)])
def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path, files, gib):
    for name, text in {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:  {100 << 20} kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert host_room(tmp_path) == gib * GIB
