"""A table that cannot follow its log reloads or fails, and an update takes effect or fails."""

import os
import shutil

import numpy as np
import pytest

from hotrow import HotrowError, write_table
from hotrow.bundle.delta import Delta
from support.tables import assert_same_bits, make_case
from support.updates import Mirror, live_table, other_processes
from support.waiting import eventually, frozen


def row(value):
    return Delta.of([1], np.full((1, 16), value))


def value_of(table):
    return table.lookup(np.array([1]))[0, 0]


def test_a_served_table_without_room_asks_for_a_reload(tmp_path, device, caplog):
    case = make_case(tmp_path, 100, spare_rows_per_table=[20], served_as="m")
    table, mirror = case.open(), Mirror(case)
    with pytest.raises(HotrowError, match=r"changes 21 keys, .* only 20 spare rows. Nothing"):
        mirror.update(np.arange(21) + 100)
    mirror.update(np.arange(15) + 100)
    keys, rows = mirror.expected()
    assert_same_bits(table.lookup(keys, device), rows)
    assert table.needs_reload() == ""
    version = mirror.update(np.arange(6) + 200, force=True)
    assert "too few spare rows" in eventually(table.needs_reload)
    with pytest.raises(HotrowError, match=r"version 2 is safe in the log.*too few spare rows"):
        live_table(case.config, timeout=0).wait_until_served(version)
    eventually(lambda: "changes 6 keys, and there is room for 5" in caplog.text)
    assert_same_bits(table.lookup(keys, device), rows)
    fresh = case.open()
    del table
    assert mirror.live.wait_until_served(version)
    mirror.check(fresh, device)
    assert [server.room for server in mirror.live.servers()] == [20]


def test_a_table_in_a_program_makes_room_by_itself(tmp_path):
    case = make_case(tmp_path, 100, spare_rows_per_table=[20])
    table, mirror = case.open(), Mirror(case)
    for first in (100, 200):
        mirror.live.wait_until_served(mirror.update(np.arange(50) + first, force=True))
        mirror.check(table)


def test_a_load_after_the_log_was_deleted_gives_the_files(tmp_path):
    case = make_case(tmp_path, 100)
    updated, mirror = case.open(), Mirror(case)
    mirror.churn(10)
    (tmp_path / "table" / "updates.log").unlink()
    assert_same_bits(case.open().lookup(case.keys), case.rows)
    mirror.check(updated)


def test_a_stalled_table_fails_after_the_grace_period_until_it_is_repaired(tmp_path, monkeypatch):
    case, log = make_case(tmp_path, 100), tmp_path / "table" / "updates.log"
    table, live = case.open(), live_table(case.config)
    live.wait_until_served(live.update(row(10), "test"))
    intact = log.read_bytes()
    with log.open("r+b") as file:
        file.seek(44)  # In the record's version.
        file.write(b"\1")
    eventually(lambda: table.host.obstacle == "bad log")
    assert (value_of(table), table.needs_reload()) == (10, "")
    monkeypatch.setenv("HOTROW_STALE_SECONDS", "0")
    with pytest.raises(HotrowError, match="stays at version 1: its update log cannot be read"):
        value_of(table)
    (tmp_path / "restored").write_bytes(intact)
    (tmp_path / "restored").replace(log)
    eventually(lambda: not table.host.obstacle)
    assert value_of(table) == 10


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("lost_versions", [1, 2])
@pytest.mark.parametrize("served_as", [None, "m"])
def test_an_update_after_a_backup_was_restored(tmp_path, force, lost_versions, served_as):
    case = make_case(tmp_path, 100, served_as=served_as)
    table, live = case.open(), live_table(case.config)
    live.update(row(10), "test")
    backup = shutil.copy(tmp_path / "table" / "updates.log", tmp_path / "backup")
    for _ in range(lost_versions):
        live.wait_until_served(live.update(row(20), "test"))
    backup.replace(tmp_path / "table" / "updates.log")
    if served_as:  # Reloading it is the server's job, and there is no server here.
        live = live_table(case.config, timeout=0.3)
        with pytest.raises(HotrowError, match="a running server is at version"):
            live.wait_until_served(live.update(row(99), "test", force))
        assert "its update log has been replaced" in eventually(table.needs_reload)
        assert (value_of(table), value_of(case.open())) == (20, 99 if live.log.version > 1 else 10)
    else:
        live.wait_until_served(live.update(row(99), "test", force))
        assert value_of(table) == 99


def test_a_copy_of_the_log_that_had_other_updates_is_not_followed(tmp_path):
    case = make_case(tmp_path / "here", 100, served_as="m")
    table, live = case.open(), live_table(case.config)
    live.update(row(10), "test")
    replica = shutil.copytree(tmp_path / "here", tmp_path / "replica")
    live.wait_until_served(live.update(row(20), "test"))
    live_table(replica / "hps.json").update(row(30), "test")
    (replica / "table" / "updates.log").replace(tmp_path / "here" / "table" / "updates.log")
    eventually(table.needs_reload)
    assert value_of(case.open()) == 30


@pytest.mark.parametrize("accident", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_log_that_has_lost_served_versions_is_not_followed(tmp_path, accident):
    case = make_case(tmp_path, 100, served_as="m")
    table, mirror = case.open(), Mirror(case)
    mirror.churn(5)
    accident(tmp_path / "table" / "updates.log")
    eventually(lambda: table.host.obstacle in ("log missing", "log replaced"))
    impatient = live_table(case.config, timeout=0)
    with pytest.raises(HotrowError, match="Nothing was changed"):
        impatient.update(row(1), "test")
    other = Mirror(case)
    for _ in range(2):
        other.update([1], force=True)
    eventually(lambda: [server.obstacle for server in impatient.servers()] == ["log replaced"])
    with pytest.raises(HotrowError, match="cannot follow the log"):
        impatient.wait_until_served(2)
    mirror.check(table)
    other.check(case.open())


def test_an_update_to_files_that_replaced_the_loaded_ones_is_not_called_served(tmp_path):
    case = make_case(tmp_path, 100)
    table = case.open()
    write_table(tmp_path / "table", case.keys, case.rows + 1)
    live = live_table(case.config, timeout=0)
    eventually(live.servers)
    version = live.update(row(99), "test")
    assert "its files have been replaced" in eventually(table.needs_reload)
    with pytest.raises(HotrowError, match="a running server is at version 0"):
        live.wait_until_served(version)
    assert_same_bits(table.lookup(case.keys), case.rows)


def test_an_update_is_not_served_while_a_standby_has_yet_to_take_over(tmp_path):
    case = make_case(tmp_path, 100)
    writer, impatient = case.open(), live_table(case.config, timeout=0)
    with other_processes(case.config) as (standby,):
        with frozen(standby.pid):
            del writer
            version = impatient.update(row(7), "test", force=True)
            with pytest.raises(HotrowError, match="did not catch up in time"):
                impatient.wait_until_served(version)
        assert live_table(case.config).wait_until_served(version)
        assert standby.ask("float(table.lookup(np.array([1]))[0, 0])") == 7
