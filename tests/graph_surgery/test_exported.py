"""Recommenders as both frameworks export them, and the real files."""

import warnings
import zipfile

import numpy as np
import onnx
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.verify.checks import CPU_TOLERANCE, Skipped, Unsafe, verify_scores
from hotrow.serving.verify.references import source_model
from support.cli import hotrow as cli
from support.graphs import assert_close, operators, run_original, to_bundle
from support.recommenders import NAMES, rows_for

# The tables that move, and the lookups that are pooled.
EXPECTED = {"deepfm": (2, 1), "dcn": (3, 0), "wide": (5, 2), "towers": (1, 1), "din": (1, 0)}


def check_everywhere(source, bundle):
    """Drawn keys, in every runtime and precision."""
    opened = Bundle.open(bundle)
    with source_model(source, opened) as original:
        findings = list(verify_scores(opened, None, [(original, CPU_TOLERANCE)], [], None))
    assert not [f for f in findings if isinstance(f, Unsafe)]
    assert [f.stage for f in findings if isinstance(f, Skipped)] == ["tensorrt runtime"]


def check_recommender(name, source, expected, device):
    bundle, conversion = to_bundle(source)
    assert (len(conversion.moved), conversion.pooled) == EXPECTED[name]
    assert conversion.is_batched
    assert operators(bundle).count("HPS_TRT") == 1
    assert "Loop" not in operators(bundle)
    runtimes = hotrow.load(bundle, "onnxruntime"), hotrow.load(bundle, "torch", device=device)
    for rows in (1, 40, 40):
        inputs = rows_for([spec.name for spec in Bundle.open(bundle).manifest.inputs], rows)
        for runtime in runtimes:
            assert_close(runtime.predict(inputs), expected(inputs))
    check_everywhere(source, bundle)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NAMES)
def test_pytorch(tmp_path, name, dynamo, device):
    from support.torch_models import export_recommender

    with warnings.catch_warnings(action="ignore"):
        source = export_recommender(name, tmp_path / "m.onnx", dynamo)
    check_recommender(name, source, lambda inputs: run_original(source, inputs), device)


@pytest.fixture(scope="module")
def keras_models():
    pytest.importorskip("tf2onnx")
    from support import keras_models

    return keras_models


@pytest.mark.parametrize("name", NAMES)
def test_keras_through_tf2onnx(tmp_path, keras_models, name):
    source = keras_models.to_onnx(keras_models.build(name), tmp_path / "m.onnx")
    check_recommender(name, source, lambda inputs: run_original(source, inputs), None)


@pytest.mark.parametrize(("name", "kind"), [("towers", "m.keras"), ("wide", "saved")])
def test_keras_file_and_saved_model(tmp_path, keras_models, name, kind):
    model, source = keras_models.build(name, activation="gelu"), tmp_path / kind
    model.save(source) if source.suffix else model.export(source, verbose=False)
    output = model.output_names[0] if source.suffix else "output_0"
    check_recommender(name, source, lambda x: {output: model([*x.values()]).numpy()}, None)
    tables = [table.name for table in Bundle.open(tmp_path / "bundle").manifest.tables]
    assert {"items_embeddings", "seen_embeddings"} & set(tables)


def test_tf2onnxs_large_model_zip(tmp_path, keras_models, monkeypatch):
    monkeypatch.setattr(np, "product", np.prod, raising=False)  # tf2onnx needs NumPy 1's name.
    model = keras_models.lookup(rows=3000)
    source = keras_models.to_onnx(model, tmp_path / "m.zip", large_model=True)
    assert len(zipfile.ZipFile(source).namelist()) == 2
    bundle, _ = to_bundle(source, min_rows=1000)
    keys = np.array([[0, 2999, -1]])
    (found,) = hotrow.load(bundle, "onnxruntime").predict({"k": keys}).values()
    np.testing.assert_array_equal(found, model(keys))
    check_everywhere(source, bundle)


@pytest.mark.parametrize("mask_token", [None, 0])
def test_a_keras_vocabulary_with_a_learned_row_for_unknown_ids(tmp_path, keras_models, mask_token):
    vocabulary = [10, 99, 2**40, -5]
    model = keras_models.lookup(vocabulary=vocabulary, mask_token=mask_token)
    model.save(tmp_path / "m.keras")
    bundle, conversion = to_bundle(tmp_path / "m.keras")
    stored = np.fromfile(bundle / "tables" / conversion.moved[0].name / "key", np.int64)
    assert set(stored) == {*vocabulary, mask_token} - {None}
    keys = np.array([[10, 2**40, -5], [0, 7, -1]])
    for runtime in ("onnxruntime", "torch"):
        (found,) = hotrow.load(bundle, runtime).predict({"k": keys}).values()
        np.testing.assert_array_equal(found, model(keys))


BAGS = [
    {"mode": "sum", "weighted": True},
    {"mode": "mean"},
    {"mode": "sum", "include_last_offset": True},
    {"mode": "mean", "padding_idx": 3},
    {"mode": "max"},
]


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("options", BAGS, ids=str)
def test_embedding_bag(tmp_path, options, dynamo, device):
    from support.torch_models import Bag, export

    if "padding_idx" in options and not dynamo:
        pytest.skip("that exporter refuses padding_idx")
    module, is_max = Bag(**options), options["mode"] == "max"
    inputs = module.inputs([2, 1, 4] if is_max else [2, 0, 1, 4])
    axes = {name: {0: "bags" if name == "offsets" else "keys"} for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        source = export(module, tmp_path / "m.onnx", inputs, dynamo, axes)
    bundle, conversion = to_bundle(source)
    assert conversion.is_batched != is_max
    assert ("Loop" in operators(bundle), conversion.pooled) == (is_max, not is_max)
    inputs = module.inputs([3, 9, 1, 1, 2] if is_max else [0, 3, 40, 0, 1, 2, 0])
    expected = {"score": module.score(inputs)}
    assert_close(hotrow.load(bundle, "onnxruntime").predict(inputs), expected)
    runtime = hotrow.load(bundle, "torch", device=device)
    for _ in range(3):  # A shape that recurs is captured.
        assert_close(runtime.predict(inputs), expected)


REAL = ["dlrm.onnx", "dlrm_embeddingbag_loop.onnx", "keras_float_ids.onnx", "ncf_opset7.onnx"]


@pytest.mark.parametrize("name", REAL)
def test_real_models(real_data, tmp_path, name, device):
    source, bundle = real_data / "onnx" / name, tmp_path / "b"
    printed = cli("convert", source, "--out", bundle, "--min-rows", 1)
    assert "left" not in printed
    has_free_batch_axis = name in ("dlrm.onnx", "keras_float_ids.onnx")
    assert ("runs alone" not in printed) == has_free_batch_axis
    onnx.checker.check_model(bundle / "model.onnx")
    assert operators(bundle).count("HPS_TRT") == 1
    check_everywhere(source, bundle)
