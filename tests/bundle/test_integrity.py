"""A bundle's tables are checked against its manifest while they load."""

import hashlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotrow import HPS, HotrowError, load
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.integrity import check_table, compute_table_digest, table_identity
from hotrow.plugin.updates.stored_table import StoredTable
from support.tables import STORAGES, make_case, model_entry, write_config

CHANGED = "the table's files have changed since the bundle was written"


def flip_a_bit(path, at=-4):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("fixture", ["bundle_v1", "bundle_v2", "bundle_v3"])
@pytest.mark.parametrize("file", ["key", "emb_vector"])
def test_one_flipped_bit_stops_every_kind_of_load(tmp_path, fixtures, fixture, file):
    bundle = Bundle.open(shutil.copytree(fixtures / fixture, tmp_path / "bundle"))
    table, width = bundle.table_folder(0), bundle.manifest.tables[0].width
    assert check_table(table, width) == table_identity(table, width)
    flip_a_bit(table / file)
    (view := tmp_path / "view").mkdir()
    shutil.copy(bundle.folder / "hps.json", view)
    (view / "tables").symlink_to(bundle.folder / "tables")
    for attempt in (
        lambda: load(bundle.folder, "onnxruntime"),
        lambda: HPS(view / "hps.json"),
        lambda: check_table(view / "tables" / table.name, width),
        lambda: StoredTable.open(table),
    ):
        with pytest.raises(HotrowError, match=CHANGED):
            attempt()


def test_a_table_that_its_bundle_links_to_is_checked_too(tmp_path, fixtures):
    bundle = Bundle.open(shutil.copytree(fixtures / "bundle_v3", tmp_path / "bundle"))
    bundle.table_folder(0).rename(tmp_path / "elsewhere")
    bundle.table_folder(0).symlink_to(tmp_path / "elsewhere")
    HPS(bundle.folder / "hps.json")
    flip_a_bit(tmp_path / "elsewhere" / "emb_vector")
    with pytest.raises(HotrowError, match=CHANGED):
        HPS(bundle.folder / "hps.json")


@settings(max_examples=20)
@given(
    st.integers(1, 40) | st.integers(30_000, 70_000),
    st.integers(1, 9),
    st.sampled_from(STORAGES),
    st.data(),
)
def test_the_loaders_checksums_are_those_of_the_standard_library(
    tmp_path_factory, rows, width, storage, data
):
    root = tmp_path_factory.mktemp("any")
    case, table = make_case(root, rows, width, storage), root / "tables" / "t"
    table.parent.mkdir()
    (root / "table").rename(table)
    write_config(case.config, model_entry(table, width, embedding_storage_per_table=[storage]))
    files = [table / "key", table / "emb_vector"]
    sums = {f"tables/t/{f.name}": hashlib.sha256(f.read_bytes()).hexdigest() for f in files}
    (root / "manifest.json").write_text(json.dumps({"checksums": sums}))
    digest = compute_table_digest(table, width)
    assert case.open().host.digest == int(digest, 16)

    damaged = data.draw(st.sampled_from(files))
    flip_a_bit(damaged, 4 * data.draw(st.integers(0, damaged.stat().st_size // 4 - 1)))
    assert compute_table_digest(table, width) != digest
    with pytest.raises(HotrowError, match=CHANGED):
        case.open()
