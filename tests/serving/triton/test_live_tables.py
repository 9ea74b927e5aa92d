"""Updates and tiers under a real Triton."""

import os
import shutil

import numpy as np
import pytest

import hotrow
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import weights
from support.serving import IN_ROCKSDB, lookup_bundle, serve_command
from support.tables import merge_json

KEYS = np.arange(50).reshape(25, 2)


@pytest.mark.parametrize("stores", [{}, IN_ROCKSDB], ids=["in-memory", "tiered"])
def test_an_update_reaches_every_instance(tmp_path, stores):
    if stores:
        pytest.importorskip("rocksdict")
    before, after = weights(50, 4), weights(50, 4, seed=1)
    bundle = lookup_bundle(tmp_path, before)
    merge_json(bundle / "hps.json", **stores)
    hotrow.write_delta(tmp_path / "delta", np.arange(50), after)
    with (
        serve_command(tmp_path, bundle, "--instances=2", "--trust-stores") as (_, address),
        hotrow.Client(address.url, "m", retries=0) as client,
    ):
        np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], before[KEYS])
        assert "served after" in cli("update", bundle, "--delta", tmp_path / "delta")
        for _ in range(20):
            np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], after[KEYS])


def test_table_files_may_be_replaced_or_cut_short_under_a_server(tmp_path):
    before = weights(50, 4)
    table = (bundle := lookup_bundle(tmp_path, before)) / "tables" / "t"

    def overwrite():
        with (table / "emb_vector").open("r+b") as file:
            file.write(bytes(400))

    accidents = [
        overwrite,
        lambda: os.truncate(table / "emb_vector", 0),
        lambda: hotrow.write_table(table, np.arange(50), weights(50, 4, seed=1)),
        lambda: shutil.rmtree(table),
    ]
    with (
        serve_command(tmp_path, bundle) as (_, address),
        hotrow.Client(address.url, "m", retries=0) as client,
    ):
        cli("models", "load", bundle, "--url", address.url)
        for accident in accidents:
            accident()
            assert str(table) in hotrow_error("models", "rollback", "--url", address.url)
            assert str(table) in hotrow_error("models", "load", bundle, "--url", address.url)
            np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], before[KEYS])
