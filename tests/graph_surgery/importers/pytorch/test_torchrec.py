"""TorchRec's collections, and its jagged tensors as requests."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.cli import hotrow as cli
from support.graphs import operators
from support.live_models import assert_scores, bundle_of, export

torchrec = pytest.importorskip("torchrec")

from torchrec.inference.modules import quantize_embeddings  # noqa: E402
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection  # noqa: E402
from torchrec.modules.fp_embedding_modules import (  # noqa: E402
    FeatureProcessedEmbeddingBagCollection,
)

from support.torchrec_models import (  # noqa: E402
    FEATURES,
    arguments_for,
    bag_collection,
    dlrm,
    sparse_features,
)


def input_names(bundle):
    return [spec.name for spec in Bundle.open(bundle).manifest.inputs]


def as_frame(arguments):
    bags = arguments["sparse_features"].to_dict()
    columns = {name: [each.tolist() for each in bag.to_dense()] for name, bag in bags.items()}
    return pd.DataFrame({"dense_features": arguments["dense_features"].tolist(), **columns})


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """All of the model is on the meta device, and its one example row has empty bags."""
    folder, model = tmp_path_factory.mktemp("dlrm"), dlrm()
    torch.save(model.state_dict(), folder / "weights.pt")
    with torch.device("meta"):
        empty = dlrm()
    example = arguments_for(1, seed=3, keys=[*FEATURES, "unused"], weighted=True)
    assert 0 in example["sparse_features"].lengths()[:4]
    return model, *bundle_of(empty, example, folder, checkpoint=folder / "weights.pt")


def test_a_dlrm_has_one_pooled_launch_and_two_inputs_for_each_feature(converted):
    _, bundle, conversion = converted
    jagged = [f"{feature}_{part}" for feature in FEATURES for part in ("values", "lengths")]
    assert input_names(bundle) == ["dense_features", *jagged]
    assert (len(conversion.moved), conversion.pooled, conversion.merged) == (3, 4, 4)
    assert operators(bundle).count("HPS_TRT") == 1 and "Loop" not in operators(bundle)
    assert not conversion.why_unbatched


@pytest.mark.parametrize("rows", [1, 50])
def test_predict_takes_the_tensor_or_a_data_frame(converted, rows):
    model, bundle, _ = converted
    arguments = arguments_for(rows, keys=["d", "other", "b", "a", "c"])
    for request in (arguments, as_frame(arguments)):
        assert_scores(bundle, request, model(**arguments))


@pytest.mark.slow
def test_so_does_the_client_and_verify_makes_up_bags(converted):
    model, bundle, _ = converted
    options = ServeOptions(Address.unused(), drain_seconds=0)
    with (
        serving([Bundle.open(bundle)], options) as server,
        hotrow.Client(server.address.url) as client,
    ):
        for arguments in (arguments_for(1), arguments_for(1500)):
            for request in (arguments, as_frame(arguments)):
                found = client.predict(request)["output_0"]
                np.testing.assert_allclose(found, model(**arguments).detach(), 1e-5, 1e-5)
        assert f"at {server.address.url}" in cli("verify", bundle, "--url", server.address.url)


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [True, False])
def test_a_saved_program_also_gets_inputs_for_each_feature(tmp_path, is_dynamic):
    model, keys = dlrm(bag_collection(weighted=True)), ["d", "unused", "a", "b", "c"]
    example, free = arguments_for(4, weighted=True, keys=keys), torch.export.ShapesCollection()
    dense, sparse = example.values()
    for tensor in (dense, sparse.values(), sparse.lengths(), sparse.weights()):
        free[tensor] = {0: torch.export.Dim.AUTO if is_dynamic else None}
    program = torch.export.export(model, (dense, sparse), dynamic_shapes=free)
    torch.export.save(program, tmp_path / "m.pt2")
    report = hotrow.convert(tmp_path / "m.pt2", out=tmp_path / "b", min_rows=1)
    assert len(input_names(tmp_path / "b")) == 13 and report.conversion.pooled == 4
    assert report.conversion.is_batched == is_dynamic
    arguments = arguments_for(9 if is_dynamic else 4, seed=1, weighted=True)
    assert_scores(tmp_path / "b", arguments, model(**arguments))


class Pooled(nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.collection = collection

    def forward(self, features):
        return self.collection(features).values()


def quantised(model, dtype):
    return quantize_embeddings(model, dtype, inplace=True)


@pytest.mark.parametrize(
    ("dtype", "weighted"),
    [
        (torch.quint4x2, False),
        pytest.param(torch.qint8, False, marks=pytest.mark.slow),
        pytest.param(torch.qint8, True, marks=pytest.mark.slow),
        pytest.param(torch.quint2x4, True, marks=pytest.mark.slow),
    ],
)
def test_quantised_tables_keep_their_scores(tmp_path, dtype, weighted):
    model = quantised(Pooled(bag_collection(weighted)), dtype)
    bundle, _ = bundle_of(model, sparse_features(3, weighted=weighted), tmp_path)
    storage, opened = "int8" if dtype == torch.qint8 else "int4", Bundle.open(bundle)
    assert opened.config.embedding_storage_per_table == [storage] * 3
    for table in opened.manifest.tables:
        name = table.name.split("_bags_")[1].replace("_weight", ".weight")
        hotrow.export_table(model, tmp_path / "t", name=name, storage=storage)
        converted = bundle / "tables" / table.name / "narrow_rows"
        assert (tmp_path / "t" / "narrow_rows").read_bytes() == converted.read_bytes()
        assert not table.rounded
    assert ("a_weights" in input_names(bundle)) == weighted
    features = sparse_features(40, weighted=weighted)
    assert_scores(bundle, features, model(features))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint4x2, torch.float16])
def test_a_quantised_model_on_the_meta_device(tmp_path, dtype):
    model, features = quantised(Pooled(bag_collection(True)), dtype), sparse_features(9, 1, True)
    empty = quantised(Pooled(bag_collection(True, torch.device("meta"))), dtype)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    hotrow.convert(empty, features, out=tmp_path / "b", checkpoint=tmp_path / "w.pt", min_rows=1)
    assert_scores(tmp_path / "b", features, model(features))
    storages = Bundle.open(tmp_path / "b").config.embedding_storage_per_table
    assert storages == [{torch.qint8: "int8", torch.quint4x2: "int4"}.get(dtype, "fp16")] * 3


@pytest.mark.slow
def test_fp16_tables_stay_fp16_and_a_bare_collection_gives_an_output_for_each_feature(tmp_path):
    model, features = bag_collection(data_type=torchrec.DataType.FP16), sparse_features(40)
    report = hotrow.convert(model, sparse_features(3), out=tmp_path / "b", min_rows=1)
    assert report.conversion.pooled == 4
    assert Bundle.open(tmp_path / "b").config.embedding_storage_per_table == ["fp16"] * 3
    assert_scores(tmp_path / "b", features, model(features).to_dict(), 2e-3)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        table = torchrec.EmbeddingConfig(60, 8, "shared", feature_names=["a", "b"])
        self.collection = torchrec.EmbeddingCollection([table])

    def forward(self, features):
        found = self.collection(features)
        a, b = found["a"], found["b"]
        cut = torch.ops.fbgemm.jagged_2d_to_dense(b.values(), b.offsets(), 2)
        return {"padded": a.to_padded_dense(5, -1.0), "cut": cut, "rows": b.values()}


@pytest.mark.slow
@pytest.mark.parametrize("is_quantised", [False, True])
def test_an_embedding_collection(tmp_path, is_quantised):
    model = Sequences()
    if is_quantised:
        from torchrec.inference.modules import quantize_inference_model

        model = quantize_inference_model(model)
    hotrow.convert(model, sparse_features(3), out=tmp_path / "b", min_rows=1)
    for features in (sparse_features(1, seed=3), sparse_features(40)):
        assert_scores(tmp_path / "b", features, model(features))


@pytest.mark.slow
def test_position_weights_and_regrouped_features(tmp_path):
    class Regrouped(Pooled):
        def forward(self, features):
            groups = [["d", "a"], ["c", "b"]]
            first, second = torchrec.KeyedTensor.regroup([self.collection(features)], groups)
            return first - second

    positions = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, 5))
    for weight in positions.parameters():
        nn.init.normal_(weight)
    model = Regrouped(FeatureProcessedEmbeddingBagCollection(bag_collection(True), positions))
    hotrow.convert(model, sparse_features(3), out=tmp_path / "b", min_rows=50)
    assert_scores(tmp_path / "b", sparse_features(40), model(sparse_features(40)))


def test_a_feature_that_the_example_lacks_is_named(tmp_path):
    with pytest.raises(hotrow.HotrowError, match="Pooled: cannot run on example_inputs: 'd'"):
        export(Pooled(bag_collection()), sparse_features(3, keys="abc"), tmp_path)
