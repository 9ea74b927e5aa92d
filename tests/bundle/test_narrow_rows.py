"""Tables that are narrow in their files."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import hotrow
from hotrow import HotrowError
from hotrow.bundle.delta import read_delta
from hotrow.bundle.integrity import compute_table_digest
from hotrow.bundle.narrow_rows import NarrowRows, RowFormat, encode_rows
from hotrow.bundle.table_files import copy_table, map_table, write_table_chunks, writing_table
from hotrow.plugin.lookup.table import Table
from hotrow.plugin.updates.stored_table import StoredTable
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.stores import rocks_case
from support.tables import (
    STORAGES,
    as_stored,
    assert_same_bits,
    make_case,
    model_entry,
    write_config,
)
from support.updates import Mirror

NARROW = STORAGES[1:]
ROWS = np.random.default_rng(0).standard_normal((40, 5), np.float32)
MATRICES = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2, max_side=35),
    elements=st.floats(-60000, 60000, width=32),
)


def open_folder(folder, width, **settings):
    config = write_config(folder.with_suffix(".json"), model_entry(folder, width, **settings))
    return Table.open(config, "m", 0)


def with_narrow_files(case, storage):
    """The configuration then names no storage, so the files decide it."""
    hotrow.write_table(case.config.parent / "table", case.keys, case.rows, storage=storage)
    config = json.loads(case.config.read_text())
    del config["models"][0]["embedding_storage_per_table"]
    case.config.write_text(json.dumps(config))
    return case


@settings(max_examples=60)
@given(MATRICES, st.sampled_from(NARROW))
def test_writing_narrow_files_rounds_as_loading_wide_ones_does(tmp_path_factory, rows, storage):
    root, keys, width = tmp_path_factory.mktemp("any"), np.arange(len(rows)), rows.shape[1]
    hotrow.write_table(root / "wide", keys, rows)
    hotrow.write_table(root / "narrow", keys, rows, storage=storage)
    expected = as_stored(rows, storage)
    on_loading = open_folder(root / "wide", width, embedding_storage_per_table=[storage])
    from_files = open_folder(root / "narrow", width)
    assert from_files.config.storage == storage
    assert from_files.host.digest == int(compute_table_digest(root / "narrow", width), 16)
    for found in on_loading.lookup(keys), from_files.lookup(keys):
        assert_same_bits(found, expected)
    assert_same_bits(map_table(root / "narrow", width)[1][:], expected)
    slack = 1e-7 + 2e-7 * np.abs(rows).max()
    assert (
        np.abs(expected - rows) <= 1.001 * RowFormat(storage, width).largest_errors(rows) + slack
    ).all()


@pytest.mark.parametrize("storage", NARROW)
def test_rounding_twice_changes_nothing(storage):
    random = np.random.default_rng(1)
    rows = (random.standard_normal((5000, 16)) + random.normal(0, 9, (5000, 1))).astype(np.float32)
    once = encode_rows(rows * np.float32(10) ** random.integers(-6, 3, (5000, 1)), storage)
    np.testing.assert_array_equal(encode_rows(once[:], storage).encoded, once.encoded)


@pytest.mark.parametrize("storage", ["int8", "int4"])
def test_any_codes_scales_and_biases_load_exactly(tmp_path, device, storage):
    """The table spans several of the loader's blocks, and rounding it again would change it."""
    random, rows, width = np.random.default_rng(2), 20_000, 27
    codes = random.integers(3, 200 if storage == "int8" else 13, (rows, width), np.uint8)
    scale, bias = random.standard_normal((2, rows, 1), np.float32)
    encoded = NarrowRows.of_codes(RowFormat(storage, width), codes, scale, bias)
    write_table_chunks(tmp_path / "t", [(np.arange(rows), encoded)], storage=storage)
    assert (tmp_path / "t" / "narrow_rows").read_bytes()[16:] == encoded.encoded.tobytes()
    keys, expected = np.arange(rows), codes * scale + bias
    table = open_folder(tmp_path / "t", width)
    assert table.host.digest == int(compute_table_digest(tmp_path / "t", width), 16)
    assert_same_bits(table.lookup(keys, device), expected)
    for other in ("fp32", "bf16"):
        table = open_folder(tmp_path / "t", width, embedding_storage_per_table=[other])
        assert_same_bits(table.lookup(keys, device), as_stored(expected, other))


@pytest.mark.parametrize("storage", NARROW)
def test_the_first_version_of_the_format(fixtures, tmp_path, storage):
    expected = {
        "int4": [[-1, 0.5, 6.5], [2, 2, 2]],
        "int8": [[-1, 0.5, 126.5], [2, 2, 2]],
    }.get(storage, [[-1, 0.5, 96], [2, 2, 2]])
    folder = shutil.copytree(fixtures / "narrow_v1" / storage, tmp_path / "t")
    assert open_folder(folder, 3).lookup(np.array([7, -3])).tolist() == expected
    hotrow.write_table(tmp_path / "new", [7, -3], expected, storage=storage)
    assert {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()} == {
        name: (folder / name).read_bytes() for name in ("key", "narrow_rows")
    }


@pytest.mark.parametrize(
    ("damage", "width", "message"),
    [
        (lambda data: data[:-1], 5, r"found 655 bytes, expected 656 \(40 keys x 5 int8\)"),
        (lambda data: data, 6, "found rows of 5 values, expected 6"),
        (lambda data: data[:9], 5, "its header is damaged"),
        (lambda data: data.replace(b"int8", b"fp32", 1), 5, "its header is damaged"),
        (lambda data: b"\xef\xbb\xbf" + data, 5, "its header is damaged"),
        (lambda data: data[:12] + bytes(4) + data[16:], 5, "its header is damaged"),
        (lambda data: data[:7] + b"\2" + data[8:], 5, "found format version 2, expected at most 1"),
        (None, 5, "found both emb_vector and narrow_rows"),
    ],
)
def test_both_readers_name_what_is_wrong_with_a_folder(tmp_path, damage, width, message):
    hotrow.write_table(tmp_path / "t", np.arange(40), ROWS, storage="int8")
    path = tmp_path / "t" / "narrow_rows"
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        ROWS.tofile(tmp_path / "t" / "emb_vector")
    for read in (open_folder, map_table):
        with pytest.raises(HotrowError, match=message):
            read(tmp_path / "t", width)


@pytest.mark.parametrize(
    ("storage", "value"), [("fp16", 7e4), ("bf16", 3.4e38), ("int8", np.nan), ("int4", np.inf)]
)
def test_a_value_out_of_range_is_named_and_nothing_is_written(tmp_path, storage, value):
    rows = np.zeros((20_000, 8), np.float32)
    rows[15_000, 3] = value
    with pytest.raises(HotrowError, match=f"key 15005: .* outside the range of {storage}"):
        hotrow.write_table(tmp_path / "t", np.arange(20_000) + 5, rows, storage=storage)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_is_rewritten_in_another_storage_is_loaded_anew(tmp_path):
    held = []
    for storage in ("fp16", "bf16", "fp32", "int4"):
        hotrow.write_table(tmp_path / "t", np.arange(40), ROWS, storage=storage)
        held.append(open_folder(tmp_path / "t", 5, embedding_storage_per_table=["fp32"]))
        assert_same_bits(held[-1].lookup(np.arange(40)), as_stored(ROWS, storage))


@pytest.mark.parametrize("storage", ["fp16", "int4"])
def test_updates_compaction_and_rollback(tmp_path, device, storage):
    case = with_narrow_files(make_case(tmp_path, 300, 9, storage), storage)
    table, mirror = case.open(), Mirror(case, storage)
    original = dict(mirror.rows)
    for _ in range(3):
        mirror.churn(40)
    mirror.live.compact(0)
    mirror.check(table, device)
    stored = StoredTable.open(tmp_path / "table")
    assert_same_bits(stored.rows(slice(None)), table.lookup(stored.keys))
    mirror.live.wait_until_served(mirror.live.roll_back(0))
    mirror.rows = original
    mirror.check(table, device)
    del table
    mirror.check(case.open(), device)


def test_rocksdb_is_filled_from_narrow_files(tmp_path):
    pytest.importorskip("rocksdict")
    case = with_narrow_files(rocks_case(tmp_path, 600, 9, "int8"), "int8")
    table, keys = case.open(), case.queries(500)
    assert (table.config.is_tiered, table.config.storage) == (True, "int8")
    assert_same_bits(table.lookup(keys), case.expected(keys))


def test_the_table_commands(tmp_path):
    np.savez(tmp_path / "t.npz", key=np.arange(40) * 3, vector=ROWS)
    wide, narrow, expected = tmp_path / "wide", tmp_path / "narrow", as_stored(ROWS, "int4")
    cli("table", "import", tmp_path / "t.npz", "--out", wide)
    printed = cli("table", "import", wide, "--out", narrow, "--storage", "int4")
    assert "40 rows x 5 int4, 640 bytes" in printed
    cli("table", "export", narrow, "--out", tmp_path / "back.npz")
    assert_same_bits(np.load(tmp_path / "back.npz")["vector"], expected)
    assert "0 rows added, 40 changed" in cli("table", "diff", wide, narrow)
    assert_same_bits(read_delta(narrow, 5).vectors, expected)
    message = hotrow_error("table", "import", wide, "--out", narrow, "--storage", "int2")
    assert "--storage: found 'int2', expected one of fp32, fp16, bf16, int8, int4" in message


def test_fp16_weights_are_copied_bit_for_bit(tmp_path):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 16)
    hotrow.export_table(halves, tmp_path / "t", storage="fp16")
    assert (tmp_path / "t" / "narrow_rows").read_bytes()[16:] == halves.tobytes()


def test_only_read_only_files_are_linked_and_they_stay_read_only(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    for folder in (source, target):
        hotrow.write_table(folder, np.arange(40), ROWS, storage="int8")
    (source / "narrow_rows").chmod(0o444)
    with writing_table(target) as draft:
        draft.rmdir()
        copy_table(source, draft)
    assert (target / "narrow_rows").samefile(source / "narrow_rows")
    assert (source / "narrow_rows").stat().st_mode & 0o777 == 0o444
    assert not (target / "key").samefile(source / "key")
