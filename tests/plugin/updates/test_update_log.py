"""The log on disk: what survives a kill, a full disk and damage."""

import errno
import itertools
import os
import shutil
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

from hotrow import HPS, HotrowError, write_table
from hotrow.bundle import integrity
from hotrow.bundle.delta import Delta, write_delta
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from support.cli import hotrow, hotrow_error
from support.tables import DEFAULT, make_case, model_entry, write_config
from support.updates import Mirror, live_table
from support.waiting import eventually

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


def test_a_tail_cut_at_any_byte_is_dropped(logged, caplog):
    case, (keys, rows), records, path = logged
    whole = path.read_bytes()
    for end in range(records[1].start + 1, records[1].end, 7):
        path.write_bytes(whole[:end])
        np.testing.assert_array_equal(case.open().lookup(keys), rows)
    eventually(lambda: "ignoring an unfinished update" in caplog.text)
    assert Mirror(case).update([1]) == 2


def flipped(data, at, bits):
    return data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]


def test_damage_before_the_tail_is_never_taken_for_a_tail(logged):
    case, _, records, path = logged
    whole = path.read_bytes()
    for at in range(0, records[0].end, 5):
        path.write_bytes(flipped(whole, at, 0x10))
        with pytest.raises(HotrowError, match=r"updates\.log: damaged at byte"):
            case.open()
    path.write_bytes(whole[:32] + bytes(48) + whole[80:])
    with pytest.raises(HotrowError, match="damaged at byte 32"):
        live_table(case.config).update(DELTA, "test")


@pytest.mark.parametrize("last", ["update", "deletion", "compaction"])
def test_a_flipped_bit_in_the_last_record_is_damage(logged, last):
    case, _, _, path = logged
    live = live_table(case.config)
    if last == "deletion":
        live.update(Delta.of([], np.empty((0, 3)), case.keys[:1]), "test")
    elif last == "compaction":
        live.compact(0)
    record, whole = live.log.records[-1], path.read_bytes()
    in_header = [(at, bit) for at in range(record.start, record.note_offset) for bit in range(8)]
    in_body = [(at, at % 8) for at in range(record.note_offset, record.end - 4, 3)]
    delta = Delta.of([1], [[1, 2, 3]])
    for at, bit in in_header + in_body:
        path.write_bytes(damaged := flipped(whole, at, 1 << bit))
        for attempt in (case.open, lambda: live_table(case.config).update(delta, "test")):
            with pytest.raises(HotrowError, match=f"damaged at byte {record.start},"):
                attempt()
        assert path.read_bytes() == damaged


def test_a_header_that_a_power_cut_tore_is_not_damage(logged):
    case, (keys, rows), records, path = logged
    whole, start, end = path.read_bytes(), records[1].start, records[1].note_offset
    for cut in range(start + 8, end, 8):
        for first, last in ((start, cut), (cut, end)):
            path.write_bytes(whole[:first] + bytes(last - first) + whole[last:])
            np.testing.assert_array_equal(case.open().lookup(keys), rows)


def test_a_compacted_record_that_is_cut_short_is_damage(logged):
    case, _, _, path = logged
    live_table(case.config).compact(0)
    path.write_bytes(path.read_bytes()[:-16])
    with pytest.raises(HotrowError, match="damaged at byte 32"):
        case.open()


def change_one_value_between_samples(folder):
    before = _native.sample_checksum(str(folder))
    with (folder / "emb_vector").open("r+b") as file:
        file.seek(5000)
        file.write(np.float32(123).tobytes())
    assert _native.sample_checksum(str(folder)) == before


@pytest.mark.parametrize("counts_as_large", [False, True])
def test_a_log_is_not_laid_over_files_that_differ_in_one_value(
    tmp_path, monkeypatch, counts_as_large
):
    if counts_as_large:
        monkeypatch.setattr(integrity, "_LARGE_TABLE_BYTES", 0)
    case = make_case(tmp_path, 40_000)
    Mirror(case).churn(2)
    change_one_value_between_samples(tmp_path / "table")
    for attempt in (case.open, lambda: live_table(case.config)):
        with pytest.raises(HotrowError, match="these updates are for other"):
            attempt()


def test_an_update_does_not_read_a_large_table_that_the_last_one_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "_LARGE_TABLE_BYTES", 0)
    case = make_case(tmp_path)
    live_table(case.config).update(DELTA, "test")
    monkeypatch.setattr(integrity, "_digest_of_files", lambda *_: pytest.fail("read the table"))
    assert live_table(case.config).update(DELTA, "test") == 2


def test_a_later_format_asks_for_an_upgrade(logged):
    case, _, _, path = logged
    path.write_bytes(path.read_bytes().replace(b"HOTROWU\2", b"HOTROWU\3"))
    with pytest.raises(HotrowError, match="format version 3, expected at most 2; upgrade"):
        case.open()


def permissions(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def test_a_log_takes_its_tables_permissions_and_compaction_keeps_its_own(tmp_path):
    case, log = make_case(tmp_path), tmp_path / "table" / "updates.log"
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(tmp_path / "table" / "emb_vector", *owner)
    (tmp_path / "table" / "emb_vector").chmod(0o440)
    live = live_table(case.config)
    for _ in range(2):
        live.update(DELTA, "test")
    assert permissions(log) == (0o640, *owner)
    log.chmod(0o600)
    live.compact(0)
    assert (len(live.log.records), permissions(log)) == (1, (0o600, *owner))


def test_the_checksum_is_crc32c():
    assert _native.crc32c(np.frombuffer(b"123456789", np.uint8), 0) == 0xE3069283


@pytest.mark.parametrize("fixture", ["updates_v1", "updates_v2"])
def test_a_stored_log_opens_and_takes_more_updates(tmp_path, fixtures, fixture):
    folder = shutil.copytree(fixtures / fixture, tmp_path / "table")
    config = write_config(tmp_path / "c.json", model_entry(folder, 2))
    table, live = Table.open(config, "m", 0), live_table(config)
    assert table.host.version == 2
    assert table.lookup(np.arange(1, 5))[:, 1].tolist() == [11, DEFAULT, 3.5, 44]
    assert live.wait_until_served(live.update(Delta.of([2], [[0, 22]]), "test"))
    assert (folder / "updates.log").read_bytes().startswith(b"HOTROWU\2")
    assert [record.version for record in live.log.records] == [1, 2, 3]
    del table
    rows = Table.open(config, "m", 0).lookup(np.arange(1, 5))
    assert rows[:, 1].tolist() == [11, 22, 3.5, 44]


def test_a_version_1_log_is_not_laid_over_other_files(tmp_path, fixtures):
    folder = shutil.copytree(fixtures / "updates_v1", tmp_path / "table")
    (folder / "emb_vector").write_bytes(bytes((folder / "emb_vector").stat().st_size))
    config = write_config(tmp_path / "c.json", model_entry(folder, 2))
    for attempt in (lambda: Table.open(config, "m", 0), lambda: live_table(config)):
        with pytest.raises(HotrowError, match="these updates are for other"):
            attempt()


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
    assert "version 2: linear: 1 upserted" in hotrow("update", bundle, "--history")
    unnamed = hotrow_error("update", bundle, "--delta", tmp_path / "delta")
    assert "--table with one of linear, embedding" in unnamed
    assert "exactly one of" in hotrow_error(*update)
    with pytest.raises(HotrowError, match=r"holds updates\.log"):
        write_table(bundle / "tables" / "linear", [1], [[1]])
