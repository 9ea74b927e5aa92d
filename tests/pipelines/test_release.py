"""`hotrow update` and `hotrow.update` on a bundle that no server has loaded."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.calibration import Calibration
from hotrow.bundle.delta import Delta
from hotrow.common.errors import HotrowWarning
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.calibrating import calibrate
from hotrow.serving.scoring.table_versions import TableVersions
from hotrow.serving.verify.released_rows import ReleasedRows
from support import catalogues
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.cross_networks import cross_inputs, cross_network
from support.daily_model import (
    REQUEST,
    STUBS,
    assert_scores,
    dense,
    first_bundle,
    save,
    scores,
    tables,
    write_deltas,
)
from support.graphs import save_model, to_bundle, weights
from support.tables import files_in, merge_json


@pytest.fixture
def live(tmp_path):
    return first_bundle(tmp_path / "first")


def test_the_command_releases_tables_and_weights_as_one_version(live, tmp_path):
    np.savez(tmp_path / "rows.npz", **REQUEST, labels=np.arange(40) % 2)
    deltas, model = write_deltas(tmp_path / "day", tables(1)), save(tmp_path, STUBS, dense(1))
    before, after = scores(tables(0), dense(0)), scores(tables(1), dense(1))
    printed = cli(
        "update", live, "--delta", deltas, "--weights", model, "--data", tmp_path / "rows.npz"
    )
    moves = np.abs(after - before)
    assert (
        f"on 40 rows, the scores move by up to {moves.max():.3g}, and by {moves.mean():.3g}"
        in printed
    )
    assert "the AUC of y goes from" in printed and "warning" not in printed
    assert "weights: 54 parameters changed\nreleased version 1 of the model" in printed
    assert_scores(live, after)
    assert Bundle.open(live).verify_checksums() == 6
    assert "items: 50 upserted, 0 deleted; new weights" in cli("update", live, "--history")
    assert "released version 2" in cli("update", live, "--rollback", 0)
    assert_scores(live, before)


def test_a_refused_release_changes_nothing(live, tmp_path):
    hotrow.update(live, weights=dense(2))
    before, deltas = files_in(live), write_deltas(tmp_path / "day", tables(1))
    stranger = write_deltas(tmp_path / "stranger", tables(1) | {"shops": weights(3, 4)})
    other = to_bundle(save(tmp_path / "other", tables(1), dense(1), "Relu"))[0]
    not_finite = tables(1) | {"users": np.full((1, 4), np.nan)}
    huge = {name: np.full_like(values, 3e38) for name, values in dense(1).items()}
    for cause, options in (
        (r"it has Relu \(a\), where the bundle has Tanh", {"weights": other}),
        ("has no table shops, only users, items", {"delta": stranger}),
        ("weight v holds inf", {"weights": dense(1) | {"v": np.full((6, 1), np.inf)}}),
        ("table users: .*key 0", {"delta": not_finite, "weights": dense(1)}),
        ("past --max-change 0.1", {"data": REQUEST, "max_change": 0.1}),
        ("past --max-mean-change 0.1", {"data": REQUEST, "max_mean_change": 0.1}),
        ("into NaN or infinity", {"data": REQUEST, "weights": huge}),
        ("--max-change needs --data", {"max_change": 1}),
        ("expected a number of at least 0", {"data": REQUEST, "max_change": np.nan}),
        ("absent is not a delta", {"delta": tmp_path / "absent"}),
        ("has a subfolder for each table", {"table": "users"}),
        (
            "two deltas for the table users",
            {"delta": {"users": tables(1)["users"], "m.users": tables(1)["users"]}},
        ),
    ):
        with pytest.raises(hotrow.HotrowError, match=cause):
            hotrow.update(live, **{"delta": deltas} | options)
    assert hotrow.update(live, delta=deltas, weights=dense(1), dry_run=True).version is None
    assert hotrow.update(live, weights=dense(2)).version == 1
    with pytest.raises(hotrow.HotrowError, match="--discard-updates"):
        hotrow.convert(tmp_path / "other" / "source.onnx", out=live)
    assert "--data goes with" in hotrow_error("update", live, "--history", "--data", "rows.npz")
    assert files_in(live) == before
    assert hotrow.update(live, delta=deltas, data=REQUEST, max_change=100).version == 2


def test_tensors_are_taken_as_they_are(live, device):
    rows = tables(1)
    users = torch.tensor(rows["users"], device=device).bfloat16().requires_grad_()
    items = torch.nn.Parameter(torch.tensor(rows["items"].T.copy())).T
    keys = torch.arange(0, 50, 2, dtype=torch.int32)
    state = {
        f"module.{name}": torch.tensor(values, device=device) for name, values in dense(1).items()
    }
    delta = {"users": users, "items": (keys, items[keys], torch.tensor([7]))}
    versions = TableVersions([Bundle.open(live)])
    assert hotrow.update(live, weights=state).version == 1
    with pytest.raises(hotrow.HotrowError, match="weights were updated during the run"):
        versions.check_unchanged()
    assert hotrow.update(live, delta=delta).version == 2
    rows["users"], rows["items"][1::2] = users.float().numpy(force=True), tables(0)["items"][1::2]
    rows["items"][7] = 0
    assert_scores(live, scores(rows, dense(1)))
    assert hotrow.update(live, rollback=1).version == 3
    assert_scores(live, scores(tables(0), dense(1)))


def test_rows_that_the_model_holds_but_the_release_lacks_are_pointed_out(live, tmp_path):
    retrained = to_bundle(save(tmp_path, tables(1), dense(1)))[0]
    with pytest.warns(HotrowWarning) as warned:
        hotrow.update(live, weights=retrained, delta={"users": tables(1)["users"]})
    assert [str(each.message)[:40] for each in warned] == [
        "about 100% of the model's rows of items "
    ]


@pytest.mark.slow
def test_a_ranker_takes_weights_and_items_together(tmp_path):
    source, catalogue = catalogues.save_ranker(tmp_path), catalogues.ranker_catalogue()
    file = catalogues.write_parquet(tmp_path / "items.parquet", catalogue)
    options = {"shared": ["user", "history"], "items": file, "item_key": "item", "min_rows": 100}
    bundle, _ = to_bundle(source, **options)
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.name in ("w1", "genre_rows", "users"):
            tensor.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, source)
    changed = catalogues.item_features(catalogue["item"], seed=3)
    as_tensors = {name: torch.tensor(values) for name, values in changed.items()}
    assert hotrow.update(bundle, weights=source, items=as_tensors).version == 1
    user, ids = {"user": 7, "history": [1, 2, 3, 4]}, np.arange(20)
    request = {name: [value] for name, value in user.items()} | {"item": ids}
    expected = catalogues.scores_row_by_row(source, changed, user, ids)
    found = hotrow.load(bundle, "onnxruntime").predict(request)["score"][:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-5)

    # A new graph over the same tables keeps the catalogue, and its updates.
    options = {"shared": options["shared"], "min_rows": 100, "fuse": False}
    hotrow.convert(source, out=tmp_path / "next", tables_from=bundle, **options)
    found = hotrow.load(tmp_path / "next", "onnxruntime").predict(request)["score"][:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_table_with_a_copy_in_the_graph_keeps_the_weights_from_changing(tmp_path):
    text = "(int64[N] k) => (float[N, 50] y) { e = Gather(t, k) y = MatMul(e, copy) }"
    table = weights(50, 4)
    bundle, _ = to_bundle(save_model(tmp_path, text, t=table, copy=table.T.copy()))
    with pytest.raises(hotrow.HotrowError, match="the graph has a copy of its rows"):
        hotrow.update(bundle, weights={"copy": -table.T})


def test_new_weights_are_calibrated_for_fp8_in_the_same_layers(tmp_path):
    _, folder = cross_network(tmp_path)
    inputs, old = cross_inputs(64), Bundle.open(folder)
    first = calibrate(old, inputs, 1.0)
    first = calibrate(old, inputs, fp8_layers=[first.layers[0].name, first.layers[2].name])
    first.write(folder / "fp8.json")
    graph = onnx.load(folder / "model.onnx").graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    state = {name: values * 1.1 for name, values in arrays.items() if values.dtype == np.float32}
    with pytest.raises(hotrow.HotrowError, match="calibrated for fp8, so new weights need --data"):
        hotrow.update(folder, weights=state)
    hotrow.update(folder, weights=state, data=inputs)
    second = Calibration.of(Bundle.open(folder))
    assert [each.is_fp8 for each in second.layers] == [each.is_fp8 for each in first.layers]
    assert len(second.ranges) == 2 and not second.ranges.keys() & first.ranges.keys()
    hotrow.update(folder, rollback=0)
    assert Calibration.of(Bundle.open(folder)) == first
    next(folder.glob("releases/*/fp8.json")).unlink()
    with pytest.raises(hotrow.HotrowError, match="version 1 have no calibration"):
        hotrow.update(folder, rollback=1)


_CHANGES = st.lists(st.lists(st.integers(-3, 12), max_size=5, unique=True), min_size=4, max_size=4)


@settings(max_examples=8)
@given(_CHANGES, st.sampled_from(["fp32", "int8"]), st.booleans())
def test_the_rows_that_are_measured_are_those_that_get_served(
    tmp_path_factory, changes, storage, has_64_bit_keys
):
    folder = tmp_path_factory.mktemp("measured")
    hotrow.write_table(folder / "rows", [*range(8), 2**32 - 2], weights(9, 4))
    text = "(int64[N] k) => (float[N, 4] y) { y = Gather(t, k) }"
    source = save_model(folder, text, t=weights(1, 4))
    bundle, _ = to_bundle(source, tables={"t": folder / "rows"}, storage={"": storage})
    merge_json(bundle / "hps.json", supportlonglong=has_64_bit_keys)
    logged, pending = (
        Delta.of(keys, weights(len(keys), 4, seed=seed), sorted({*deleted} - {*keys}))
        for seed, (keys, deleted) in enumerate([changes[:2], changes[2:]])
    )
    keys, lookup = np.array([*range(-3, 13), 2**32 - 2]), Lookup("m", 0, 4, None, None)

    def release(delta):
        hotrow.update(bundle, delta=(delta.keys, delta.vectors, delta.deleted))
        return open_tables(Bundle.open(bundle))[0].lookup(keys)

    served = release(logged)
    rows = ReleasedRows(Bundle.open(bundle), {"t": pending})
    np.testing.assert_array_equal(rows.before(lookup, keys, None), served)
    np.testing.assert_array_equal(rows.after(lookup, keys, None), release(pending))


def test_a_new_graph_shares_the_tables_files_and_starts_with_their_updates(live, tmp_path):
    hotrow.update(live, delta=tables(1))
    merge_json(live / "hps.json", supportlonglong=False)
    source, out = save(tmp_path, STUBS, dense(1), "Relu"), tmp_path / "second"
    assert f"users: 50 rows x 4; shared with {live}" in str(
        hotrow.convert(source, out=out, tables_from=live)
    )
    for file in ("users/key", "users/emb_vector", "items/emb_vector"):
        assert (out / "tables" / file).samefile(live / "tables" / file)
    assert (out / "hps.json").read_text().count('"supportlonglong": false') == 1
    expected = scores(tables(1), dense(1), lambda h: h.clip(0))
    model = hotrow.load(out, "onnxruntime")
    from_the_end = {name: keys - 50 for name, keys in REQUEST.items()}
    np.testing.assert_allclose(model.predict(from_the_end)["y"], expected, atol=1e-5)
    # From here on, each bundle has a history of its own.
    hotrow.update(out, delta=tables(2))
    assert_scores(live, scores(tables(1), dense(0)))
    shutil.rmtree(live)
    assert_scores(out, scores(tables(2), dense(1), lambda h: h.clip(0)))


def test_tables_from_refuses_what_it_cannot_share(live, tmp_path):
    def convert(constants, **options):
        text = f"(int64[N] k) => (float[N, 4] y) {{ y = Gather({min(constants)}, k) }}"
        source = save_model(tmp_path, text, **constants)
        return to_bundle(source, tables_from=Bundle.open(live), **options)[0]

    with pytest.raises(hotrow.HotrowError, match="has none of the tables users, items"):
        convert({"renamed": weights(9, 4)})
    with pytest.raises(hotrow.HotrowError, match="found width 5, expected 4"):
        convert({"items": weights(9, 5)})
    with pytest.raises(hotrow.HotrowError, match="keeps its storage"):
        convert({"items": weights(9, 4)}, storage={"items": "int8"})
    renamed = convert({"renamed": weights(1, 4)}, tables={"renamed": live / "tables" / "items"})
    assert (renamed / "tables/items/key").samefile(live / "tables/items/key")
    (live / "tables/users/emb_vector").write_bytes(bytes(800))
    with pytest.raises(hotrow.HotrowError, match="files have changed"):
        convert({"users": weights(1, 4)})


@pytest.mark.slow
def test_a_training_loop_releases_its_module(tmp_path):
    from support.torch_models import Dcn

    torch.manual_seed(0)
    model = Dcn()
    inputs = {"fields": torch.randint(5, (32, len(model.tables))), "dense": torch.randn(32, 3)}
    model(**inputs)  # The batch norm gets its first statistics.
    hotrow.convert(model, inputs, out=tmp_path / "b", min_rows=1)
    served, optimiser = (
        hotrow.load(tmp_path / "b", "onnxruntime"),
        torch.optim.Adam(model.parameters(), 0.1),
    )
    model(**inputs).sum().backward()
    optimiser.step()
    delta = {name: rows for name, rows in model.named_parameters() if name.startswith("tables")}
    report = hotrow.update(tmp_path / "b", delta=delta, weights=model)
    assert model.training and "served after" in str(report)
    found = served.predict({name: tensor.numpy() for name, tensor in inputs.items()})
    assert found.version == report.version == 1
    np.testing.assert_allclose(found["output_0"], model.eval()(**inputs).detach(), atol=1e-5)
