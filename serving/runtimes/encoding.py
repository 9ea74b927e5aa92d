"""Puts the native input encoder in front of a graph, for a model that takes strings or raw columns.

serving/backend/executor/encoder/input_encoder.cpp reads the description that is written here.
"""

import functools
import json
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.encoded_inputs import names_in_graph
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import encoding_of
from hotrow.serving.backend._executor import InputEncoder
from hotrow.serving.runtimes.base import Runtime
from hotrow.serving.runtimes.program import Program

_Run = Callable[[Arrays], Arrays]
# No later character is a space, combines or decomposes.
_CHARACTERS = 0x30000


@functools.cache
def _character_tables() -> dict[str, Any]:
    spaces, classes, decompositions, composites = "", [], [], []
    for code in range(_CHARACTERS):
        character = chr(code)
        if character.isspace():
            spaces += character
        if combining_class := unicodedata.combining(character):
            classes.append([code, combining_class])
        parts = unicodedata.decomposition(character)
        if parts and not parts.startswith("<"):  # Those with a tag are for other forms than NFC.
            decompositions.append([code, *map(ord, unicodedata.normalize("NFD", character))])
            if unicodedata.is_normalized("NFC", character):
                composites.append([code, *(int(part, 16) for part in parts.split())])
    tables = {"classes": classes, "decompositions": decompositions, "composites": composites}
    return {"spaces": spaces, "unicode": tables}


def _log_id_rules(bundle: Bundle) -> dict[str, Any]:
    from hotrow.features.readers.ids import CELL_ERRORS  # These load Numba.
    from hotrow.features.readers.numbers import MISSING_WORDS

    encoding = encoding_of(bundle)
    return _character_tables() | {
        "respells": encoding is None or encoding.format_version > 1,
        "missing_words": sorted(MISSING_WORDS),
        "cell_errors": CELL_ERRORS,
    }


def _describe(bundle: Bundle) -> dict[str, Any]:
    encoded = bundle.manifest.encoded_inputs
    description: dict[str, Any] = {
        "raw_inputs": [spec.model_dump() for spec in bundle.manifest.inputs],
        "graph_inputs": [e.model_dump(exclude={"examples"}, exclude_none=True) for e in encoded],
    }
    if any(source.function.startswith("log_") for each in encoded for source in each.sources):
        description["log_ids"] = _log_id_rules(bundle)
    return description


def without_encoder(bundle: Bundle) -> Bundle:
    """Return the bundle with the inputs of its graph, which is how runtimes see it."""
    manifest, encoded = bundle.manifest, bundle.manifest.encoded_inputs
    if not encoded:
        return bundle
    changes: dict[str, object] = {
        "inputs": [TensorSpec(name=e.name, dtype=e.dtype, shape=e.shape) for e in encoded],
        "encoded_inputs": [],
        "shared": names_in_graph(manifest.shared, encoded),
    }
    if items := manifest.items:
        changes["items"] = items.model_copy(update={"key": names_in_graph([items.key], encoded)[0]})
    return replace(bundle, manifest=manifest.model_copy(update=changes))


def program_with_encoder(bundle: Bundle, program: Program) -> Program:
    """`program` was made for the bundle without its encoder."""
    if not bundle.manifest.encoded_inputs:
        return program
    return replace(program, description=program.description | {"encoder": _describe(bundle)})


def _open_encoder(bundle: Bundle) -> InputEncoder:
    try:
        return InputEncoder(json.dumps(_describe(bundle)))
    except HotrowError as error:
        raise HotrowError(f"{bundle.folder}: {error}") from None


def after_encoding(bundle: Bundle, run: _Run) -> _Run:
    """Wrap `run`, which takes the graph's inputs, so that it takes the bundle's checked inputs."""
    if not bundle.manifest.encoded_inputs:
        return run
    encoder = _open_encoder(bundle)
    return lambda inputs: run(encoder.encode(inputs))


class EncodingRuntime(Runtime):
    """Wraps a runtime that was opened on the bundle without its encoder."""

    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        super().__init__(bundle)
        self.name, self.device, self.precision = runtime.name, runtime.device, runtime.precision
        self._encoder, self._runtime = _open_encoder(bundle), runtime

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Outputs:
        return self._run(self._bundle.manifest.conform(inputs))

    def predict_many(self, requests: Iterable[Mapping[str, ArrayLike]]) -> list[Outputs]:
        checked = map(self._bundle.manifest.conform, requests)
        return self._runtime.predict_many([self._encoder.encode(inputs) for inputs in checked])

    def trace(self, inputs: Arrays) -> Arrays:
        return self._runtime.trace(self._encoder.encode(inputs))

    def _run(self, inputs: Arrays) -> Outputs:
        return self._runtime.predict(self._encoder.encode(inputs))
