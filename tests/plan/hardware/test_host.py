import pytest

from pintpot.plan.hardware.host import (
    cpu_quotas,
    fast_cpus,
    memory_headrooms,
    physical_cores,
    probe,
)

VERSION_2 = {
    "proc/self/cgroup": "0::/outer/inner",
    "sys/fs/cgroup/outer/cpu.max": "150000 100000",
    "sys/fs/cgroup/outer/memory.max": "1000",
    "sys/fs/cgroup/outer/memory.current": "900",
    "sys/fs/cgroup/outer/memory.stat": "anon 500\nactive_file 100\ninactive_file 200\nshmem 100",
    "sys/fs/cgroup/outer/inner/cpu.max": "max 100000",
    "sys/fs/cgroup/outer/inner/memory.max": "max",
    "sys/fs/cgroup/outer/inner/memory.current": "800",
}
# As in Docker: the path is the host's, and the container's own group is mounted at the top.
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "active_file 1\ntotal_active_file 300",
}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_cgroups_limit_cores_and_memory_and_file_cache_counts_as_free(tmp_path, files):
    hardware = probe(write(tmp_path, files))
    assert (hardware.cores, hardware.available_ram) == (1, 400)


def test_without_cgroups_there_are_no_limits(tmp_path):
    assert [*cpu_quotas(tmp_path), *memory_headrooms(tmp_path)] == []
    assert probe(tmp_path).available_ram > 2**20


@pytest.mark.parametrize(
    ("capacities", "frequencies", "expected"),
    [
        ([1024, 1024, 870, 380], [], [0, 1, 2]),  # Arm's big, middle and little cores
        ([1024] * 4, [5100, 4800, 3800, 2500], [0, 1, 2]),  # Intel's P, E and low-power E cores
        ([], [5700, 5700, 5400, 5400], [0, 1, 2, 3]),
        ([1024, 100], [], [0, 1, 2, 3]),  # not known for all
    ],
)
def test_only_far_slower_cores_are_left_out(tmp_path, capacities, frequencies, expected):
    for name, values in (("cpu_capacity", capacities), ("cpufreq/cpuinfo_max_freq", frequencies)):
        paths = (f"sys/devices/system/cpu/cpu{cpu}/{name}" for cpu in range(4))
        write(tmp_path, dict(zip(paths, map(str, values), strict=False)))
    assert fast_cpus(range(4), tmp_path) == expected
    assert fast_cpus([3], tmp_path) == [3]


def test_sibling_threads_count_once(tmp_path):
    siblings = {0: "0,2", 1: "1,3", 2: "0,2", 3: "1,3"}
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write(tmp_path, {path.format(cpu): text for cpu, text in siblings.items()})
    assert physical_cores([0, 1, 2, 3], tmp_path) == 2
    assert physical_cores([0, 2], tmp_path) == 1
    assert physical_cores([8, 9], tmp_path) == 2
