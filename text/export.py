"""Exports a Hugging Face model as a bundle, whose table is the model's word embeddings."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from hotrow.bundle.file_names import SAMPLES, TEXT, TOKENIZER
from hotrow.bundle.signature import Arrays, split
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.graph_surgery.convert import Conversion, convert
from hotrow.text.description import Description
from hotrow.text.files import read_texts
from hotrow.text.graphs import export_onnx
from hotrow.text.int8 import quantise
from hotrow.text.samples import Samples, sample_inputs
from hotrow.text.source import SourceText
from hotrow.text.tokens import Tokeniser

_CALIBRATION_TEXTS, _CALIBRATION_BATCH = 512, 8
_MAX_BATCHES = {"embed": 128, "classify": 128, "answer": 16, "generate": 16}


def _calibration_batches(folder: Path, description: Description, texts: Arrays) -> Iterator[Arrays]:
    tokenise, count = Tokeniser(folder, description), len(next(iter(texts.values())))
    for batch in split(texts, count, _CALIBRATION_BATCH):
        tokens = tokenise(batch)
        yield {spec.name: tokens[spec.name] for spec in description.token_signature.inputs}


def export_text(
    source: SourceText,
    folder: Path,
    *,
    name: str,
    max_new_tokens: int,
    max_batch: int | None = None,
    calibration: Path | None = None,
) -> Conversion:
    """Write a bundle into the empty `folder`. With `calibration` texts, it is INT8."""
    description = source.describe(max_new_tokens)
    texts = None
    if calibration:
        if source.task == "generate":
            raise HotrowError("--int8 works only for encoders, and this model generates text")
        texts = read_texts(calibration, description.input_names, _CALIBRATION_TEXTS)
        description = description.model_copy(update={"is_int8": True})
    description.write(folder / TEXT)
    source.tokenizer.backend_tokenizer.save(str(folder / TOKENIZER), pretty=False)
    inputs = sample_inputs(description)
    Samples.of(inputs, source.predict(inputs, description)).write(folder / SAMPLES)
    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        graph = Path(scratch, "model.onnx")
        with progress("export"):
            export_onnx(source, description, graph)
        if texts:
            with progress("calibrate"):
                batches = _calibration_batches(folder, description, texts)
                quantise(graph, Path(scratch, "int8.onnx"), batches)
            graph = Path(scratch, "int8.onnx")
        with progress("convert"):
            return convert(
                graph,
                folder,
                name=name,
                min_rows=source.vocabulary_size,
                cache_fraction=1.0,
                max_batch=max_batch or _MAX_BATCHES[source.task],
            )
