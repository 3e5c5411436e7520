"""Pinning and quotas, on machines that exist only as files."""

import os
import subprocess

import pytest

from command_line import BUILD, PATIENCE
from rankwise import _native
from rankwise._launch import cpus


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return str(root)


def machine(root, packages, nodes, caches, cores):
    """Each count is for one domain of the level above. Cores are numbered in turns from the
    packages, as on many Xeons, and their second threads come after all the first ones.
    """
    total = packages * nodes * caches * cores
    files = {}
    for cpu in range(2 * total):
        package, index = cpu % packages, cpu % total // packages
        for name, span in [
            ("topology/core_siblings_list", nodes * caches * cores),
            (f"node{package * nodes + index // (caches * cores)}/cpulist", caches * cores),
            ("cache/index3/shared_cpu_list", cores),
            ("topology/thread_siblings_list", 1),
        ]:
            first = index // span * span
            members = [each * packages + package for each in range(first, first + span)]
            if packages == 1 and span > 1:
                text = f"{first}-{members[-1]},{first + total}-{members[-1] + total}"
            else:
                text = ",".join(map(str, members + [each + total for each in members]))
            files[f"sys/devices/system/cpu/cpu{cpu}/{name}"] = text
    return write(root, files), range(2 * total)


@pytest.mark.parametrize(
    ("ranks", "shares"),
    [
        (1, [[0, 3, 1, 4, 2, 5]]),
        (2, [[0, 3], [1, 4, 2, 5]]),
        (3, [[0, 3], [1, 4], [2, 5]]),
        (4, [[0], [3, 1], [4], [2, 5]]),
        (8, [[0], [0], [3], [1], [4], [4], [2], [5]]),
    ],
)
def test_ranks_share_a_core_only_if_they_must(tmp_path, ranks, shares):
    root, allowed = machine(tmp_path, 1, 1, 1, 3)
    assert cpus.shares(cpus.topology(allowed, root), ranks) == shares


def test_ranks_stay_inside_the_narrowest_domain_that_has_room(tmp_path):
    root, allowed = machine(tmp_path, 2, 2, 4, 8)
    host = cpus.topology(allowed, root)
    places = {cpu: _native.domains_of(cpu, root) for cpu in allowed}
    assert places[128 + 19] == [1, 1, 17, 19]
    # The levels are those of a package, a NUMA node and a cache.
    for ranks, levels in [(2, 1), (3, 0), (4, 2), (8, 2), (16, 3), (30, 3), (100, 3), (128, 3)]:
        shares = cpus.shares(host, ranks)
        given = [cpu for share in shares for cpu in share]
        assert len(shares) == ranks and sorted(given) == list(allowed)
        assert [places[cpu] for cpu in given] == sorted(places.values())
        for share in shares:
            assert len(share) >= 2 * (128 // ranks)
            assert {cpu ^ 128 for cpu in share} == set(share)
            assert len({tuple(places[cpu][:levels]) for cpu in share}) == 1


def test_only_allowed_cpus_count_and_a_silent_kernel_has_a_core_for_each(tmp_path):
    root, _ = machine(tmp_path, 1, 1, 2, 4)
    assert cpus.shares(cpus.topology([2, 3, 4, 5, 6], root), 2) == [[2, 3], [4, 5, 6]]
    assert cpus.shares(cpus.topology(range(4), str(tmp_path / "absent")), 2) == [[0, 1], [2, 3]]


VERSION_1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f\n0::/"


@pytest.mark.parametrize(
    ("own", "files", "quota"),
    [
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/a b", {"pod/cpu.max": "200000 100000", "pod/a b/cpu.max": "max 100000"}, 2),
        ("0::/pod/a", {"pod/cpu.max": "400000 100000", "pod/a/cpu.max": "150000 50000"}, 3),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (VERSION_1, {"cpu/other/cpu.cfs_quota_us": "1", "cpu/other/cpu.cfs_period_us": "1"}, None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, own, files, quota):
    write(tmp_path / "sys/fs/cgroup", files)
    root = write(tmp_path, {"proc/self/cgroup": own})
    assert _native.cpu_quota(root) == quota
    assert cpus.usable(root) == min(len(os.sched_getaffinity(0)), max(quota or 1 << 20, 1))


@pytest.mark.builds
def test_a_small_all_reduce_crosses_caches_about_as_often_as_a_barrier():
    command = ["cmake", "--build", BUILD, "--target", "rankwise-line-count"]
    subprocess.run(command, check=True, timeout=10 * PATIENCE)
    table = subprocess.check_output([BUILD / "rankwise-line-count"], text=True, timeout=PATIENCE)
    rows = {line[:24].strip(): line[24:].replace("/", "").split() for line in table.splitlines()}
    *_, pinned, busiest, unpinned, _ = map(int, rows["all_reduce, 8 B"])
    assert 16 < pinned < 128 < unpinned
    assert busiest < 64
    assert pinned < 2 * int(rows["barrier, 0 B"][4])
