"""One core in a process, and one host copy of a table among processes."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hotrow
from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowWarning
from hotrow.plugin.lookup.table import Table
from support.tables import assert_same_bits, make_case, segments
from support.updates import Mirror, live_table, other_processes
from support.waiting import eventually


def test_handles_share_a_table_until_the_last_one_goes(tmp_path):
    case, before = make_case(tmp_path), segments()
    first, second = case.open(), case.open()
    assert first.host is second.host
    assert len(segments() - before) == 1
    del first, second
    assert segments() <= before


def test_a_loaded_table_ignores_its_files_and_a_new_load_sees_them(tmp_path):
    old = make_case(tmp_path, seed=1)
    table = old.open()
    (tmp_path / "table" / "emb_vector").write_bytes(b"")
    new = make_case(tmp_path, keys=old.keys, seed=2)
    assert_same_bits(table.lookup(old.keys), old.rows)
    assert_same_bits(new.open().lookup(old.keys), new.rows)


def test_another_process_attaches_to_the_owners_copy(tmp_path):
    case, before = make_case(tmp_path), segments()
    table = case.open()
    script = (
        "import sys, hotrow; hps = hotrow.HPS(sys.argv[1]);"
        "print(hps.lookup([0], 'm', 0)[0, 0].item(), flush=True); input()"
    )
    for environment, shares in (({"HOTROW_TABLE_OWNER": str(os.getpid())}, True), ({}, False)):
        with subprocess.Popen(
            [sys.executable, "-c", script, case.config],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as child:
            assert float(child.stdout.readline()) == table.lookup(case.keys[case.keys == 0])[0, 0]
            assert (segments(child.pid) == segments() - before) is shares
            child.communicate(b"\n")


class Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_char_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


class Fields(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("fields", ctypes.POINTER(Field)))


def virtual(instance, slot, *argument_types):
    table = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, *argument_types)(table[slot])


def test_ctypes_and_import_reach_the_same_core(tmp_path):
    case, before = make_case(tmp_path), segments()
    library = ctypes.CDLL(hotrow.plugin.library_path(), ctypes.RTLD_GLOBAL)
    library.getCreators.restype = ctypes.POINTER(ctypes.c_void_p)
    creator = library.getCreators(ctypes.byref(ctypes.c_int32()))[0]
    texts = {b"ps_config_file": bytes(case.config), b"model_name": b"m"}
    numbers = {b"format_version": 1, b"table_id": 0, b"emb_vec_size": 16}
    fields = (Field * 5)(
        *(Field(name, text, 6, len(text)) for name, text in texts.items()),
        *(Field(name, n.to_bytes(4, "little"), 5, 1) for name, n in numbers.items()),
    )
    create_plugin = virtual(creator, 4, ctypes.c_char_p, ctypes.POINTER(Fields), ctypes.c_int32)
    plugin = create_plugin(creator, b"layer", Fields(5, fields), 1)
    loaded_through_ctypes = segments() - before
    assert len(loaded_through_ctypes) == 1

    table = case.open()
    assert segments() - before == loaded_through_ctypes
    virtual(plugin, 3)(plugin)  # The deleting destructor.
    assert_same_bits(table.lookup(case.keys), case.rows)


def test_the_library_is_harmless_when_preloaded_and_exports_only_its_own_names():
    library = hotrow.plugin.library_path()
    shell = subprocess.run(
        ["sh", "-c", "echo fine"], env={"LD_PRELOAD": library}, capture_output=True
    )
    assert (shell.returncode, shell.stdout, shell.stderr) == (0, b"fine\n", b"")
    listing = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True)
    assert {name for name in listing.split() if "6hotrow" not in name} == {
        "getCreators",
        "hotrow_gpu_fault",
        "setLoggerFinder",
    }


def test_the_client_imports_no_framework_and_no_plugin():
    script = "import sys, hotrow; hotrow.Client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "tensorflow", "onnxruntime", "hotrow.plugin._native"} & set(modules)


def test_siblings_that_start_together_load_one_copy(tmp_path):
    case = make_case(tmp_path, 100_000)
    with other_processes(case.config, 3) as children:
        assert len({inode for child in children for inode in segments(child.pid)}) == 1


def test_versions_share_an_unchanged_table_and_updates_wait_for_one_to_go(tmp_path):
    keys, before = [*range(300), 7], segments()
    first, second = (make_case(tmp_path / version, keys=keys, served_as="a") for version in "12")
    changed = make_case(tmp_path / "3", keys=keys, seed=1, served_as="a")
    reordered = make_case(tmp_path / "4", keys=[1, 0, *keys[2:]], served_as="a")
    unrelated = make_case(tmp_path / "5", keys=keys)
    with pytest.warns(HotrowWarning, match="repeat"):
        old, new, *others = (case.open() for case in (first, second, changed, reordered, unrelated))
    assert len(segments() - before) == 4

    live, row = live_table(second.config, timeout=0.5), old.lookup(np.array([1]))
    with pytest.raises(hotrow.HotrowError, match="shares this table with another version"):
        live.wait_until_served(live.update(Delta.of([1], np.ones((1, 16))), "test"))
    assert_same_bits(old.lookup(np.array([1])), row)
    del old, others
    eventually(lambda: new.host.version == 1)
    assert (new.lookup(np.array([1])) == 1).all()
    with pytest.warns(HotrowWarning, match="repeat"):
        assert_same_bits(first.open().lookup(np.array([1])), row)


def test_freeze_sparse_keeps_the_loaded_table_for_a_new_version(tmp_path):
    first = make_case(tmp_path / "1", embedding_table_names=["frozen"])
    second = make_case(
        tmp_path / "2", 50, seed=1, embedding_table_names=["frozen"], freeze_sparse=True
    )
    old, new = first.open(), second.open()
    del old
    assert_same_bits(new.lookup(first.keys), first.rows)
    del new
    assert_same_bits(second.open().lookup(second.keys), second.rows)


def resources():
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    counts = [len(list(Path("/proc/self", part).iterdir())) for part in ("fd", "task")]
    return resident, counts


def test_fifty_reloads_leave_memory_flat(tmp_path, device):
    cases = [make_case(tmp_path / str(n), 20_000, 64, seed=n % 2) for n in range(3)]
    Mirror(cases[1]).churn(100)
    readings = []
    for number in range(53):
        case = cases[number % 3]
        table = case.open()  # Beside the last, as a server does it.
        table.lookup(case.keys[:10], device)
        if number in (4, 52):
            readings.append(resources())
    (early, early_counts), (late, _) = readings
    assert late - early < table.host.bytes / 2
    # The log opens in the background, which also opens the table's files for a moment.
    eventually(lambda: max(np.subtract(resources()[1], early_counts)) <= 1, 10)


_BUSY_AT_EXIT = """
import sys, threading
import numpy as np
import hotrow
hps, started = hotrow.HPS(sys.argv[1]), threading.Barrier(4)

def look_up(keys):
    started.wait()
    while True:
        hps.lookup(keys, "m", 0)

for count in (1, 1000, 200_000):
    threading.Thread(target=look_up, args=[np.arange(count)], daemon=True).start()
started.wait()
hps.lookup(np.arange(200_000), "m", 0)
"""


def test_a_program_may_end_while_its_daemon_threads_look_up(tmp_path):
    command = [sys.executable, "-c", _BUSY_AT_EXIT, make_case(tmp_path).config]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr


def test_a_served_table_is_frozen_by_its_served_name_or_not_at_all(tmp_path):
    first = make_case(tmp_path / "1", served_as="ranker", spare_rows_per_table=[5])
    frozen = {"seed": 1, "served_as": "ranker", "freeze_sparse": True, "spare_rows_per_table": [5]}
    second = make_case(tmp_path / "2", model="tuesday", **frozen)
    with pytest.raises(hotrow.HotrowError, match="cannot be frozen"):
        Table.open(second.config, "tuesday", 0)
    old, mirror = first.open(), Mirror(first)
    kept = Table.open(second.config, "tuesday", 0)
    mirror.check(kept)
    mirror.update(np.arange(20) + 100, force=True)
    eventually(old.needs_reload)
    mirror.check(Table.open(second.config, "tuesday", 0))
