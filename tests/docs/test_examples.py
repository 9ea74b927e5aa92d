"""The README's steps train and serve a model. The guides' examples then run against that server."""

import contextlib
import gzip
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle, write_manifest
from hotrow.features.synthetic import write_synthetic_log
from support.graphs import save_model, weights
from support.manual import DOCS, README, Reader, blocks, examples

ROWS = 500
# serving.md comes last, because it ends by unloading the model.
GUIDES = [
    page
    for page in sorted(DOCS.glob("*.md"), key=lambda page: (page.name == "serving.md", page))
    if page.name not in ("tutorial.md", "ranking.md")
    and any(example.is_run for example in examples(page))
]


def write_inputs(folder):
    """Writes the files that the guides name, and returns the variables that they assume."""
    import torch

    bundle = Bundle.open(folder / "build" / "dlrm")
    for copy in ("build/dlrm_tuesday", "bundles/dlrm"):
        shutil.copytree(bundle.folder, folder / copy)
    # A retrained model has rows of its own. A mere copy would be refused for lacking the updates.
    tuesday, manifest = folder / "build/dlrm_tuesday", bundle.manifest
    for rows in tuesday.glob("tables/*/emb_vector"):
        (np.fromfile(rows, np.float32) / 2).tofile(rows)
    write_manifest(tuesday, manifest.model, manifest, manifest.tables)
    (folder / "clicks.tsv.gz").write_bytes(gzip.compress((folder / "clicks.tsv").read_bytes()))
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    frame = pd.read_csv(folder / "clicks.tsv", sep="\t", names=names, dtype=str, nrows=26)
    (folder / "days").mkdir()
    frame.assign(user_id=7).to_parquet(folder / "days" / "1.parquet")
    (folder / "hps.json").write_text(blocks(DOCS / "configuration.md", "json")[0])
    vectors = weights(26, 128)
    hotrow.write_table(folder / "tables" / "items", np.arange(26), vectors)
    torch.save({"items.weight": torch.tensor(vectors)}, folder / "checkpoint.pt")
    text = "(int64[N, 2] k) => (float[N, 2, 128] y) { y = Gather(items, k) }"
    save_model(folder, text, items=weights(2, 128)).rename(folder / "stub.onnx")
    save_model(folder, text, items=weights(1000, 128)).rename(folder / "model.onnx")
    width = next(table.width for table in bundle.manifest.tables if table.name == "embedding")
    hotrow.write_delta(folder / "deltas" / "0900", [1], weights(1, width))
    return {
        "hotrow": hotrow,
        "keys": np.arange(26).reshape(1, 26),
        "dense": np.zeros((1, 13), np.float32),
        "frame": frame,
    }


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    for module in ("tensorflow", "torch", "tensorrt_rtx_bindings"):
        pytest.importorskip(module)
    folder = tmp_path_factory.mktemp("manual")
    write_synthetic_log(folder / "clicks.tsv", ROWS)
    (steps,) = (example for example in examples(README) if example.output)
    with contextlib.chdir(folder), Reader() as reader:
        reader.follow(steps)
        Path("scores.csv").rename("served.csv")
        reader.variables |= write_inputs(folder)
        yield reader


def test_the_readmes_steps_score_every_row(reader):
    scores = pd.read_csv("served.csv")["score"]
    assert len(scores) == ROWS and scores.between(0, 1).all() and scores.nunique() > ROWS / 2


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_prints_what_it_shows(reader, page):
    for example in examples(page):
        if not example.is_run:
            continue
        reader.follow(example)
