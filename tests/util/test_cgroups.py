"""The default number of threads under CPU quotas, on made-up trees of Linux's files."""

import os

import pytest

from uopc import target

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "35 25 0:30 {} /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct"
CPUSET = "36 25 0:31 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"
UNIFIED = "37 25 0:32 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"


def v2(folder, quota):
    return {f"sys/fs/cgroup/{folder}/cpu.max": f"{quota} 100000"}


def v1(folder, quota, mount="cpu,cpuacct"):
    path = f"sys/fs/cgroup/{mount}/{folder}"
    return {f"{path}/cpu.cfs_quota_us": quota, f"{path}/cpu.cfs_period_us": 50000}


# The lines of /proc/self/cgroup and of mountinfo, the groups' files, and the threads of 16 cores.
SYSTEMS = {
    "container": (["0::/"], [V2], v2("", 250000), 3),
    "own group": (["0::/a/b"], [V2], v2("a", "max") | v2("a/b", 200000), 2),
    "tighter ancestor": (["0::/a/b/c"], [V2], v2("a", 300000) | v2("a/b/c", 800000), 3),
    "sibling's quota": (["0::/a/b"], [V2], v2("a/b", "max") | v2("a/c", 100000), 16),
    "less than a core": (["0::/a"], [V2], v2("a", 1000), 1),
    "more than the cores": (["0::/a"], [V2], v2("a", 6400000), 16),
    "outside its namespace": (["0::/../b"], [V2], v2("", 100000), 16),
    "damaged files": (["?", "0::/a/b"], ["?", V2], v2("a", 400000) | v2("a/b", ""), 4),
    "odd names": (
        ["0::/my job/a:b"],
        [r"30 24 0:26 /my\040job /sys/fs/cgroup/c\040d rw - cgroup2 none rw"],
        v2("c d/a:b", 500000),
        5,
    ),
    "v1 beside v2": (
        ["5:cpuset:/other", "4:cpu,cpuacct:/job/step", "0::/other"],
        [CPUSET, V1.format("/"), UNIFIED],
        v1("job", 300000) | v1("job/step", -1) | v1("other", 50000) | v1("job", 50000, "cpuset"),
        6,
    ),
    "v1 container": (
        ["4:cpu,cpuacct:/docker/id/inner"],
        [V1.format("/docker/id")],
        v1("", 400000) | v1("inner", 350000),
        7,
    ),
    "another group's mount": (["4:cpu:/docker/id2"], [V1.format("/docker/id")], v1("", 50000), 16),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "threads"), SYSTEMS.values(), ids=SYSTEMS)
def test_threads_keep_to_the_tightest_quota(groups, mounts, files, threads, tmp_path, monkeypatch):
    proc = {"proc/self/cgroup": "\n".join(groups), "proc/self/mountinfo": "\n".join(mounts)}
    for name, text in (files | proc).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(target, "Path", lambda path: tmp_path / path.lstrip("/"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert target.usable_cores() == threads
