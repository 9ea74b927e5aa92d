import dataclasses
import json

import numpy as np
import pytest

import hotrow
from hotrow.features.encoding import DENSE_INPUT, KEY_INPUT
from hotrow.features.synthetic import write_synthetic_log
from hotrow.training.dataset import Dataset
from hotrow.training.settings import PRESETS
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import operators

pytest.importorskip("tensorflow")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "log.tsv"
    write_synthetic_log(path, 1500)
    return path


def test_the_reference_preset_with_int32_keys_unfused(log, tmp_path):
    out = tmp_path / "reference"
    cli(
        "train",
        log,
        "--out",
        out,
        "--preset",
        "reference",
        "--epochs",
        1,
        "--key-type",
        "int32",
        "--no-fuse",
    )
    assert json.loads((out / "metrics.json").read_text())["dense_parameters"] == 2_368_897
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["inputs"] + manifest["outputs"] == [
        {"name": "categorical_features", "dtype": "int32", "shape": [-1, 26]},
        {"name": "numerical_features", "dtype": "float32", "shape": [-1, 13]},
        {"name": "output_1", "dtype": "float32", "shape": [-1, 1]},
    ]
    assert [table["width"] for table in manifest["tables"]] == [128]
    assert operators(out).count("HPS_TRT") == 1
    assert 0 < (out / "model.onnx").stat().st_size - 2_368_897 * 4 < 20_000


def test_the_test_rows_do_not_shape_the_model(log, tmp_path):
    from hotrow.training.loop import fit

    write_synthetic_log(tmp_path / "other.tsv", 300, seed=1)
    lines = log.read_text().splitlines(keepends=True)
    (tmp_path / "mixed.tsv").write_text(
        "".join(lines[:1200]) + (tmp_path / "other.tsv").read_text()
    )
    first, second = Dataset.read(log), Dataset.read(tmp_path / "mixed.tsv")
    assert (len(first.test), first.encoding) == (300, second.encoding)
    settings = dataclasses.replace(PRESETS["small"], max_epochs=2)
    one, two = (fit(d.train, d.encoding, settings).model for d in (first, second))
    np.testing.assert_array_equal(one.predict(first.test.inputs), two.predict(first.test.inputs))


def test_a_step_changes_only_the_rows_of_its_batch(log):
    from hotrow.training.dataset import Vocabulary
    from hotrow.training.dlrm import Dlrm
    from hotrow.training.loop import _make_step

    dataset = Dataset.read(log)
    vocabulary, batch = Vocabulary(dataset.train, 5), dataset.train[:4]
    model = Dlrm(PRESETS["small"], dataset.encoding, vocabulary)
    before, rows = model.tables["embedding"].numpy(), vocabulary.rows_of(batch.inputs[KEY_INPUT])
    assert len(vocabulary) in rows
    _make_step(model, PRESETS["small"])(rows, batch.inputs[DENSE_INPUT], batch.labels)
    changed = np.flatnonzero((model.tables["embedding"].numpy() != before).any(axis=1))
    assert set(changed) == set(rows.ravel()) - {len(vocabulary)}
    counts = [(dataset.train.inputs[KEY_INPUT] == key).sum() for key in vocabulary.keys]
    assert counts == sorted(counts, reverse=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: lines[:10], "found 10 rows, expected at least 50"),
        (lambda lines: [line[2:] for line in lines], "found no label column"),
        (lambda lines: ["0" + line[1:] for line in lines], "found only label 0"),
    ],
)
def test_a_log_that_cannot_be_learnt_from(log, tmp_path, change, cause):
    (tmp_path / "log").write_text("".join(change(log.read_text().splitlines(keepends=True))))
    with pytest.raises(hotrow.HotrowError, match=cause):
        Dataset.read(tmp_path / "log")


def test_a_folder_of_other_files_is_not_overwritten(log, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    assert "will not replace this folder" in hotrow_error("train", log, "--out", tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "mine"
