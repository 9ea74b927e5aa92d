"""Runs a text bundle in this process: the tokeniser, the graph's runtime and post-processing."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import DYNAMIC, Arrays
from hotrow.serving.runtimes.base import Runtime
from hotrow.text.answers import Answers
from hotrow.text.description import IDS, MASK, NEW_IDS, Description
from hotrow.text.tokens import Tokeniser

PAST, PAST_MASK, PRESENT = "past", "past_mask", "present"
_NO_TOKEN = -1
# The KV cache grows by this many tokens at a time, so that a GPU sees few distinct shapes.
_PAST_STEP = 32


class TokenModel:
    """Runs the graph on token ids: once, or in generation once for each new token."""

    def __init__(self, bundle: Bundle, description: Description, runtime: Runtime) -> None:
        self._description, self._runtime = description, runtime
        self._past = next((s.shape for s in bundle.manifest.inputs if s.name == PAST), None)

    @property
    def device(self) -> int | None:
        return self._runtime.device

    def predict(self, tokens: Arrays) -> Arrays:
        return self._runtime.predict(tokens) if self._past is None else self._generate(tokens)

    def _generate(self, tokens: Arrays) -> Arrays:
        """Decode greedily. `past` is the KV cache, and its mask hides the part not yet written."""
        assert self._past is not None
        description, ids, mask = self._description, tokens[IDS], tokens[MASK]
        rows, limit = len(ids), description.max_tokens
        # Padding that all rows share would use up positions for nothing.
        first = mask.any(axis=0).argmax()
        ids, mask = ids[:, first:], mask[:, first:]
        size = min(ids.shape[1] + description.max_new_tokens + _PAST_STEP, limit)
        past = np.zeros((rows, size, *(n for n in self._past[2:] if n != DYNAMIC)), np.float32)
        past_mask, written = np.zeros((rows, size), np.int64), 0
        new_ids = np.full((rows, description.max_new_tokens), _NO_TOKEN)
        unfinished = np.ones(rows, bool)
        for step in range(description.max_new_tokens):
            seen = slice(max(math.ceil(written / _PAST_STEP) * _PAST_STEP, 1))
            given = {IDS: ids, MASK: mask, PAST: past[:, seen], PAST_MASK: past_mask[:, seen]}
            outputs = self._runtime.predict(given)
            fresh = slice(written, written + ids.shape[1])
            written = fresh.stop
            past[:, fresh], past_mask[:, fresh] = outputs[PRESENT], mask
            chosen = outputs["logits"].argmax(axis=1)
            new_ids[unfinished, step] = chosen[unfinished]
            unfinished &= ~np.isin(chosen, description.end_ids)
            if not unfinished.any():
                break
            ids, mask = chosen[:, None], np.ones((rows, 1), np.int64)
        return {NEW_IDS: new_ids}


class TextModel(Runtime):
    """Takes strings, as a list or an array, and gives arrays with a row for each."""

    def __init__(self, bundle: Bundle, description: Description, runtime: Runtime) -> None:
        super().__init__(bundle)
        self.name, self.device, self.precision = runtime.name, runtime.device, runtime.precision
        self._signature, self._side_inputs = description.signature, description.side_inputs
        self._tokeniser = Tokeniser(bundle.folder, description)
        self._model = TokenModel(bundle, description, runtime)
        self._answers = Answers(bundle.folder, description)

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Outputs:
        return Outputs(self._signature.run_in_batches(inputs, self._max_batch, self._run))

    def _run(self, inputs: Arrays) -> Arrays:
        tokens = self._tokeniser(inputs)
        side_inputs = {spec.name: tokens.pop(spec.name) for spec in self._side_inputs}
        return self._answers(inputs | side_inputs | self._model.predict(tokens))
