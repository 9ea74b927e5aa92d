"""`hotrow train`."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from hotrow.commands.options import BundleOut, CacheFraction, Fuse, MaxBatch
from hotrow.common.errors import require
from hotrow.training.settings import PRESETS, Settings

if TYPE_CHECKING:
    from hotrow.hps_config.signature import Arrays
    from hotrow.training.dataset import Examples


def _import_tensorflow() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # oneDNN gains nothing at these sizes, and announces itself whatever the log level.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    require("tensorflow", "train")


def train_bundle(
    data: Path,
    out: Path,
    settings: Settings,
    *,
    key_type: Literal["int64", "int32"] = "int64",
    onnx: Path | None = None,
    fuse: bool = True,
    cache_fraction: float = 0.2,
    max_batch: int = 1024,
) -> "tuple[Examples, Arrays]":
    """Train, export, convert and verify. Returns the test rows and TensorFlow's scores."""
    from hotrow.common.metrics import auc, describe_quality, log_loss
    from hotrow.common.progress import progress
    from hotrow.graph_surgery.convert import convert, model_name_for
    from hotrow.hps_config.bundle import (
        FEATURES,
        METRICS,
        Bundle,
        check_bundle_target,
        writing_bundle,
    )
    from hotrow.serving.verify import check_parity, run_source_model
    from hotrow.training.dataset import Dataset

    check_bundle_target(out, elsewhere=[data, *([onnx] if onnx else [])])
    dataset = Dataset.read(data, key_type)
    _import_tensorflow()
    from hotrow.training.dlrm import OUTPUT
    from hotrow.training.loop import fit

    trained = fit(dataset.train, dataset.encoding, settings)
    model, test = trained.model, dataset.test
    scores = {OUTPUT: model.predict(test.inputs)}
    test_auc, test_loss = auc(test.labels, scores[OUTPUT]), log_loss(test.labels, scores[OUTPUT])
    metrics = {
        "format_version": 1,
        "test_auc": test_auc,
        "test_log_loss": test_loss,
        "validation_log_loss": trained.validation_log_loss,
        "train_rows": len(dataset.train),
        "test_rows": len(test),
        "epochs": trained.epochs,
        "dense_parameters": model.dense_parameters,
        "settings": dataclasses.asdict(settings),
    }
    print(
        f"trained {model.dense_parameters:,} dense parameters and {len(model.vocabulary):,} table "
        f"rows on {len(dataset.train):,} rows, for {trained.epochs} epochs"
    )
    with writing_bundle(out) as draft, tempfile.TemporaryDirectory() as scratch:
        source = onnx or Path(scratch, "source.onnx")
        with progress("export and convert"):
            model.export(source)
            dataset.encoding.write(draft / FEATURES)
            (draft / METRICS).write_text(json.dumps(metrics, indent=2) + "\n")
            convert(
                source,
                draft,
                name=model_name_for(out),
                fuse=fuse,
                cache_fraction=cache_fraction,
                max_batch=max_batch,
            )
        bundle = Bundle.open(draft)
        references = {
            "TensorFlow": scores,
            "the original ONNX graph": run_source_model(source, bundle, test.inputs),
        }
        for finding in check_parity(bundle, test.inputs, references):
            print(finding)
    print(f"test on the last {len(test):,} rows: {describe_quality(test_auc, test_loss)}")
    print(f"wrote {out}")
    return test, scores


def train(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A labelled log in Criteo's format.")
    ],
    out: BundleOut,
    preset: Annotated[
        Literal["small", "reference"], typer.Option(help="reference is the DLRM of HPS's demo.")
    ] = "small",
    epochs: Annotated[
        int, typer.Option(min=1, help="At most; training stops early.")
    ] = Settings.max_epochs,
    min_count: Annotated[
        int, typer.Option(min=1, help="Rarer ids get no row.")
    ] = Settings.min_count,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = Settings.seed,
    key_type: Literal["int64", "int32"] = "int64",
    onnx: Annotated[Path | None, typer.Option(help="Also keep the unconverted model here.")] = None,
    fuse: Fuse = True,
    cache_fraction: CacheFraction = 0.2,
    max_batch: MaxBatch = 1024,
) -> None:
    """Train a DLRM, then export, convert and verify it.

    The last 20% of the rows are the test set, which training never sees.
    """
    settings = dataclasses.replace(
        PRESETS[preset], max_epochs=epochs, min_count=min_count, seed=seed
    )
    train_bundle(
        data,
        out,
        settings,
        key_type=key_type,
        onnx=onnx,
        fuse=fuse,
        cache_fraction=cache_fraction,
        max_batch=max_batch,
    )
