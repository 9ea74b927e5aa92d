"""The log on disk: what survives a kill, a full disk and damage."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from hotrow import HPS, HotrowError, write_table
from hotrow.bundle.delta import Delta, write_delta
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from support.cli import hotrow, hotrow_error
from support.tables import DEFAULT, make_case, model_entry, write_config
from support.updates import Mirror, live_table

DISK_CALLS = ("pwrite", "fsync", "ftruncate", "replace")
DELTA = Delta.of([1, 900], np.full((2, 16), 9), [0])


def break_call(patch, number, action):
    """`action` happens in place of the `number`th change to the disk, or half way through it."""
    calls = itertools.count()

    def wrap(real):
        def call(*arguments):
            if next(calls) != number:
                return real(*arguments)
            if real.__name__ == "pwrite":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
            return action()

        return call

    for name in DISK_CALLS:
        patch.setattr(os, name, wrap(getattr(os, name)))


def is_killed_at(number, work):
    if (child := os.fork()) == 0:
        try:
            break_call(pytest.MonkeyPatch(), number, lambda: os.kill(os.getpid(), signal.SIGKILL))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def fails_for_space_at(number, work):
    def refuse():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        break_call(patch, number, refuse)
        try:
            work()
        except HotrowError as error:
            assert "cannot write: No space left on device" in str(error)
            return True
    return False


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("breaks_at", [is_killed_at, fails_for_space_at])
@pytest.mark.parametrize("work", ["first update", "update", "compaction"])
def test_a_writer_may_be_cut_short_at_every_step(tmp_path, breaks_at, work):
    outcomes = set()
    for step in itertools.count():
        case = make_case(tmp_path / str(step), 50)
        mirror = Mirror(case)
        before = [mirror.churn(5) for _ in range(0 if work == "first update" else 3)]
        running = case.open()

        def attempt(case=case):
            live = live_table(case.config)
            live.compact(1) if work == "compaction" else live.update(DELTA, "test")

        was_cut_short = breaks_at(step, attempt)
        mirror.live.log.refresh()
        took_effect = mirror.live.log.version > len(before)
        assert took_effect or was_cut_short or work == "compaction"
        outcomes.add(took_effect)
        if took_effect:
            mirror.note(DELTA)
        copy = shutil.copytree(tmp_path / str(step), tmp_path / f"restarted{step}")
        mirror.check(Table.open(copy / "hps.json", "m", 0))
        mirror.churn(5)
        mirror.check(running)
        if not was_cut_short:
            break
    assert step >= 8
    assert outcomes == ({False} if work == "compaction" else {False, True})


def test_a_disk_that_is_really_full(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small file system")
    case = make_case(tmp_path / "source", 50)
    write_delta(tmp_path / "small", [1], np.ones((1, 16)))
    write_delta(tmp_path / "large", np.arange(5000), np.zeros((5000, 16)))
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=128k none disk && cp -r source/* disk || exit
        for delta in large small; do "$0" -m hotrow update disk --delta $delta; done
        cp disk/table/updates.log source/table
    """
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "No space left on device. The table stays at version 0" in done.stderr
    assert "logged version 1" in done.stdout
    assert case.open().lookup(np.array([1, 4000]))[:, 0].tolist() == [1, DEFAULT]


@pytest.fixture
def logged(tmp_path):
    """A case with two versions, the rows of the first, and the log's records."""
    case = make_case(tmp_path, 20, 3)
    mirror = Mirror(case)
    mirror.churn(2)
    first = mirror.expected()
    mirror.churn(2)
    return case, first, mirror.live.log.records, tmp_path / "table" / "updates.log"


def test_a_tail_cut_at_any_byte_is_dropped(logged, capfd):
    case, (keys, rows), records, path = logged
    whole = path.read_bytes()
    for end in range(records[1].start + 1, records[1].end, 7):
        path.write_bytes(whole[:end])
        np.testing.assert_array_equal(case.open().lookup(keys), rows)
    assert "ignoring an unfinished update" in capfd.readouterr().err
    assert Mirror(case).update([1]) == 2


def test_damage_before_the_tail_is_never_taken_for_a_tail(logged):
    case, _, records, path = logged
    whole = path.read_bytes()
    for at in range(0, records[0].end, 5):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        with pytest.raises(HotrowError, match=r"updates\.log: damaged at byte"):
            case.open()
    path.write_bytes(whole[:32] + bytes(48) + whole[80:])
    with pytest.raises(HotrowError, match="damaged at byte 32"):
        live_table(case.config).update(DELTA, "test")


def test_a_log_is_not_laid_over_other_files(logged, tmp_path):
    case, *_ = logged
    np.ones((20, 3), np.float32).tofile(tmp_path / "table" / "emb_vector")
    with pytest.raises(HotrowError, match="these updates are for other"):
        case.open()


def test_a_later_format_asks_for_an_upgrade(logged):
    case, _, _, path = logged
    path.write_bytes(path.read_bytes().replace(b"HOTROWU\1", b"HOTROWU\2"))
    with pytest.raises(HotrowError, match="format version 2, expected at most 1; upgrade"):
        case.open()


def test_the_checksum_is_crc32c():
    assert _native.crc32c(np.frombuffer(b"123456789", np.uint8), 0) == 0xE3069283


def test_version_1_opens(tmp_path, fixtures):
    config = write_config(tmp_path / "c.json", model_entry(fixtures / "updates_v1", 2))
    table = Table.open(config, "m", 0)
    assert table.host.version == 2
    assert table.lookup(np.arange(1, 5))[:, 1].tolist() == [11, DEFAULT, 3.5, 44]


def test_the_command(bundle, tmp_path):
    hps, update = HPS(bundle / "hps.json"), ("update", bundle, "--table", "linear")
    key = np.fromfile(bundle / "tables" / "linear" / "key", np.int64)[0]
    before = hps.lookup([key, 5], "fixture", 0)
    write_delta(tmp_path / "delta", [5], [[2.5]], [key])
    printed = hotrow(*update, "--delta", tmp_path / "delta")
    assert "logged version 1 (1 upserted, 1 deleted)\nserved after" in printed
    assert hps.lookup([key, 5], "fixture", 0).tolist() == [[0], [2.5]]
    hotrow(*update, "--rollback", 0)
    np.testing.assert_array_equal(hps.lookup([key, 5], "fixture", 0), before)
    assert "version 2: 1 upserted, 1 deleted" in hotrow(*update, "--compact")
    assert "expected one of linear, embedding" in hotrow_error("update", bundle, "--history")
    assert "exactly one of" in hotrow_error(*update)
    with pytest.raises(HotrowError, match=r"holds updates\.log"):
        write_table(bundle / "tables" / "linear", [1], [[1]])
