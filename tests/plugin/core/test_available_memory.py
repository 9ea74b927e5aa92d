import re
from pathlib import Path

import pytest

from hotrow.plugin import _native

GIB = 2**30
POD, CONTAINER = "kubepods/pod", "kubepods/pod/container"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Machine:
    """The files of a machine with 64 GiB free, under either version of control groups."""

    def __init__(self, root, version):
        self.root, self.version = root, version
        self.set_swap(0)
        self.join(CONTAINER)

    def set_swap(self, gibibytes):
        lines = f"MemAvailable: {64 << 20} kB\nHugePages_Total: 0\nSwapFree: {gibibytes << 20} kB\n"
        write(self.root / "proc/meminfo", lines)

    def join(self, group):
        lines = f"5:cpu,cpuacct:/\n4:memory:/{group}\n0::/" if self.version == 1 else f"0::/{group}"
        write(self.root / "proc/self/cgroup", lines + "\n")

    def limit(self, group, gibibytes, anonymous=0, shared=0, files=0):
        if self.version == 1:
            folder, name = self.root / "sys/fs/cgroup/memory" / group, "memory.limit_in_bytes"
            counters = {
                "total_cache": files + shared,
                "total_rss": anonymous,
                "total_shmem": shared,
            }
            unlimited = 2**63 - 4096
        else:
            folder, name = self.root / "sys/fs/cgroup" / group, "memory.max"
            counters = {"anon": anonymous, "file": files + shared, "shmem": shared}
            unlimited = "max"
        write(folder / name, f"{unlimited if gibibytes is None else gibibytes * GIB}\n")
        write(folder / "memory.stat", "".join(f"{k} {v * GIB}\n" for k, v in counters.items()))

    def available(self):
        return _native.available_memory(str(self.root)) / GIB


@pytest.fixture(params=[1, 2], ids=["cgroup v1", "cgroup v2"])
def machine(request, tmp_path):
    return Machine(tmp_path, request.param)


@pytest.mark.parametrize("limit", [None, 100])
def test_a_limit_past_the_machine_changes_nothing(machine, limit):
    machine.limit(CONTAINER, limit, anonymous=3)
    assert machine.available() == 64


def test_loaded_tables_use_up_a_limit_and_cached_files_do_not(machine):
    machine.limit(CONTAINER, 16, anonymous=1, shared=10, files=5)
    assert machine.available() == 5


@pytest.mark.parametrize(("limit", "expected"), [(None, 64), (16, 16)])
def test_swap_is_no_room_for_a_table_that_must_be_pinned(machine, limit, expected):
    machine.limit(CONTAINER, limit)
    machine.set_swap(100)
    assert machine.available() == expected


def test_the_tightest_ancestor_decides(machine):
    machine.limit(CONTAINER, 16, anonymous=1)
    machine.limit(POD, 20, anonymous=12)
    machine.limit("kubepods/another", 1)
    assert machine.available() == 8


@pytest.mark.parametrize("named", ["", CONTAINER])
def test_a_container_sees_its_own_group_as_the_mount(machine, named):
    machine.join(named)
    machine.limit("", 4, anonymous=1)
    assert machine.available() == 3


def test_a_limit_that_is_already_passed_leaves_nothing(machine):
    machine.limit(CONTAINER, 4, shared=5)
    assert machine.available() == 0


def test_a_process_outside_the_namespace_is_not_held_to_its_limit(machine):
    machine.join("../elsewhere")
    machine.limit("", 4)
    assert machine.available() == 64


def test_without_proc_nothing_is_known(tmp_path):
    assert _native.available_memory(str(tmp_path)) is None


def test_this_machine_has_some_room_and_no_more_than_it_holds():
    totals = re.findall(r"MemTotal: +(\d+) kB", Path("/proc/meminfo").read_text())
    assert 0 < _native.available_memory("/") <= sum(map(int, totals)) * 1024
