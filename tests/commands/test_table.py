import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotrow import HotrowError, write_table
from hotrow.bundle import table_files
from hotrow.bundle.delta import Delta, read_delta
from hotrow.graph_surgery.importers.interchange import export_file, import_file
from hotrow.plugin.updates.difference import Difference
from hotrow.plugin.updates.stored_table import StoredTable
from support.cli import hotrow, hotrow_error
from support.graphs import save_model, to_bundle, weights
from support.tables import model_entry, write_config
from support.updates import live_table


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(table_files, "_CHUNK_BYTES", 3 * 2 * 4)


def contents(folder):
    stored = StoredTable.open(folder)
    return dict(zip(stored.keys.tolist(), stored.rows(slice(None)).tolist(), strict=True))


def test_a_diff_applied_as_an_update_gives_the_new_table(tmp_path):
    text = "(int64[N] k) => (float[N, 2] y) { y = Gather(t, k) }"
    bundle, _ = to_bundle(save_model(tmp_path, text, t=weights(9, 2)))
    keys, rows = (
        np.array([8, 7, 6, 2**40, 3]),
        np.concatenate([weights(9, 2)[:5:-1], np.ones((2, 2))]),
    )
    write_table(tmp_path / "new", keys, rows)
    old = bundle / "tables" / "t"
    said = hotrow("table", "diff", old, tmp_path / "new", "--out", tmp_path / "delta")
    assert "1 rows added, 1 changed, 5 deleted" in said
    assert read_delta(tmp_path / "delta", 2).keys.tolist() == [2**40, 3]
    hotrow("update", bundle, "--table", "t", "--delta", tmp_path / "delta")
    assert contents(old) == contents(tmp_path / "new")
    attached, _ = to_bundle(tmp_path / "source.onnx", tmp_path / "again", tables={"t": old})
    assert contents(attached / "tables" / "t") == contents(old)
    said = hotrow("table", "info", bundle)
    assert all(part in said for part in ("5 rows x 2", f"from 3 to {2**40}", "version 1"))
    assert "0 rows added, 0 changed" in hotrow(
        "table", "diff", old, tmp_path / "new", "--out", tmp_path / "delta"
    )
    assert "apart from" in hotrow_error("table", "diff", old, tmp_path / "new", "--out", old)


ROWS = st.lists(st.tuples(st.integers(-4, 9), st.sampled_from([0.0, -0.0, 1.5])), min_size=1)


@given(ROWS, ROWS)
def test_any_difference_turns_one_table_into_the_other(tmp_path_factory, before, after):
    folder = tmp_path_factory.mktemp("tables")
    for name, items in ("old", before), ("new", after):
        write_table(folder / name, [key for key, _ in items], [[value] * 2 for _, value in items])
    new = StoredTable.open(folder / "new")
    found = Difference.between(StoredTable.open(folder / "old"), new)
    upserts = dict(
        zip(new.keys[found.upserts].tolist(), new.rows(found.upserts)[:, 0].tolist(), strict=True)
    )
    result = {k: repr(v) for k, v in (dict(before) | upserts).items() if k not in found.deleted}
    assert result == {key: repr(value) for key, value in dict(after).items()}
    assert all(repr(dict(before).get(key)) != repr(value) for key, value in upserts.items())


@pytest.mark.parametrize("name", ["t.npz", "t.parquet"])
def test_out_and_in_again(tmp_path, name):
    keys = [-(2**63), 5, 2**63 - 1, 5, *range(10, 20)]
    write_table(tmp_path / "a", keys, weights(14, 2))
    export_file(StoredTable.open(tmp_path / "a"), tmp_path / name)
    import_file(tmp_path / name, tmp_path / "b", None, None)
    assert contents(tmp_path / "b") == dict(zip(keys, weights(14, 2).tolist(), strict=True))


def test_the_commands_import_and_export(tmp_path):
    np.save(tmp_path / "rows.npy", [[1, np.nan], [3, 4]])
    np.save(tmp_path / "keys.npy", [7, 7])
    options = ["--keys", tmp_path / "keys.npy", "--out", tmp_path / "t"]
    assert "1 keys repeat" in hotrow("table", "import", tmp_path / "rows.npy", *options)
    hotrow("table", "export", tmp_path / "t", "--out", tmp_path / "t.parquet")
    assert pq.read_table(tmp_path / "t.parquet").to_pydict() == {"key": [7], "vector": [[3, 4]]}
    assert "is not a table" in hotrow_error("table", "info", tmp_path)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"id": [1], "vector": [[1.0]]}, "expected 'key'; choose with --keys"),
        ({"key": [1, 2], "vector": [[1.0], [1.0, 2.0]]}, "row 2: found 2 values"),
        ({"key": [1, None], "vector": [[1.0], [2.0]]}, "found a null"),
        ({"key": ["a"], "vector": [[1.0]]}, "keys: found object"),
        ({"key": [1], "vector": ["text"]}, "expected some lists of numbers"),
        (None, "cannot read a table from it"),
    ],
)
def test_bad_parquet_leaves_the_old_table(tmp_path, columns, cause):
    write_table(tmp_path / "t", [1], [[5, 6]])
    (tmp_path / "t.parquet").write_text("text")
    if columns:
        pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(HotrowError, match=cause):
        import_file(tmp_path / "t.parquet", tmp_path / "t", None, None)
    assert contents(tmp_path / "t") == {1: [5, 6]}


@pytest.mark.parametrize("spelling", [0, -(2**32)], ids=["unsigned", "signed"])
def test_updates_of_32_bit_keys_meet_the_rows_of_the_files(tmp_path, spelling):
    changed, gone = 3_000_000_000, 4_000_000_000
    write_table(tmp_path / "t", [1, changed + spelling, gone + spelling], [[1], [2], [3]])
    config = write_config(tmp_path / "c.json", model_entry("t", 1), supportlonglong=False)
    live = live_table(config)
    live.update(Delta.of([changed], [[9]]), "test")
    live.update(Delta.of([], np.empty((0, 1)), [gone]), "test")
    for _ in range(2):
        assert contents(tmp_path / "t") == {1: [1], changed + spelling: [9]}
        live.compact(0)


def test_import_deletes_an_update_log_only_on_request(tmp_path, fixtures):
    folder = shutil.copytree(fixtures / "updates_v2", tmp_path / "table")
    np.save(tmp_path / "rows.npy", np.ones((3, 2), np.float32))
    command = ("table", "import", tmp_path / "rows.npy", "--out", folder)
    assert "--discard-updates" in hotrow_error(*command)
    assert StoredTable.open(folder).version == 2
    hotrow(*command, "--discard-updates")
    assert (StoredTable.open(folder).version, StoredTable.open(folder).keys.tolist()) == (
        0,
        [0, 1, 2],
    )
