"""Tokenises strings, and pads them into the graph's inputs."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from hotrow.bundle.file_names import TOKENIZER
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError, require
from hotrow.text.description import (
    IDS,
    MASK,
    MAX_WINDOWS,
    OFFSETS,
    TYPES,
    Description,
)

NOT_IN_CONTEXT = -1
# Padding to a few lengths lets requests share a batch, and lets a GPU reuse its CUDA graphs.
SHORT_LENGTHS = (16, 32, 48, 64)
_LENGTHS = (*SHORT_LENGTHS, 96, 128, 192, 256, 384)
_LONG_STEP = 128
Rows = list[list[Any]]
"""For each text, its windows: the tokenizers library's encodings."""


def window_overlap(description: Description) -> int:
    """The tokens that a long context's windows share: 128 of 384, as SQuAD models are trained."""
    return description.max_tokens // 3


def read_tokenizer(folder: Path) -> Any:
    library = require("tokenizers", "text")
    try:
        return library.Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # The library raises a plain Exception.
        raise HotrowError(f"{folder / TOKENIZER}: {error}") from None


class Tokeniser:
    def __init__(self, folder: Path, description: Description) -> None:
        self._description, self._tokenizer = description, read_tokenizer(folder)
        self._names = [
            s.name for s in (*description.token_signature.inputs, *description.side_inputs)
        ]
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if description.task in ("embed", "classify"):
            self._tokenizer.enable_truncation(
                description.max_tokens, direction=description.truncation_side
            )

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = self.split(inputs)
        return self.pad(rows, self.length_for(rows))

    def split(self, inputs: Arrays) -> Rows:
        """`inputs` have been checked against the description's signature."""
        description = self._description
        if description.task == "answer":
            pairs = zip(inputs["question"].flat, inputs["context"].flat, strict=True)
            return [self._windows(question, context) for question, context in pairs]
        texts = [description.prefix + text for text in inputs["text"].flat]
        encodings = self._tokenizer.encode_batch_fast(texts)
        if description.task == "generate":
            room = description.max_tokens - description.max_new_tokens
            if (longest := max(map(len, encodings))) > room:
                raise HotrowError(f"input text: found {longest} tokens, expected at most {room}")
            if description.start_id is None and not all(map(len, encodings)):
                raise HotrowError("input text: it is empty, and the model has no start token")
        return [[encoding] for encoding in encodings]

    def _windows(self, question: str, context: str) -> list[Any]:
        question_tokens, context_tokens = self._tokenizer.encode_batch(
            [question, context], add_special_tokens=False
        )
        limit = self._description.max_tokens - self._tokenizer.num_special_tokens_to_add(True)
        if len(question_tokens) > limit // 2:
            raise HotrowError(
                f"input question: found {len(question_tokens)} tokens, "
                f"expected at most {limit // 2}"
            )
        room = limit - len(question_tokens)
        context_tokens.truncate(
            room, window_overlap(self._description), self._description.truncation_side
        )
        if len(context_tokens.overflowing) >= MAX_WINDOWS:
            raise HotrowError(
                f"input context: found {len(context_tokens.overflowing) + 1} windows of "
                f"{self._description.max_tokens} tokens, expected at most {MAX_WINDOWS}"
            )
        joined = self._tokenizer.post_process(question_tokens, context_tokens)
        return [joined, *joined.overflowing]

    def length_for(self, rows: Rows) -> int:
        longest = max((len(window) for row in rows for window in row), default=1)
        padded = next(
            (n for n in _LENGTHS if n >= longest), math.ceil(longest / _LONG_STEP) * _LONG_STEP
        )
        return min(padded, self._description.max_tokens)

    def pad(self, rows: Rows, length: int) -> Arrays:
        description = self._description
        shape = (len(rows), max(map(len, rows), default=1), length)
        arrays = {
            IDS: np.full(shape, description.pad_id, np.int64),
            MASK: np.zeros(shape, np.int64),
            TYPES: np.zeros(shape, np.int64),
        }
        if description.task == "answer":
            arrays[OFFSETS] = np.full((*shape, 2), NOT_IN_CONTEXT, np.int64)
        for row, windows in enumerate(rows):
            for number, window in enumerate(windows):
                ids = window.ids or [description.start_id]
                # A completion follows its prompt directly, so a prompt is padded on the left.
                span = slice(-len(ids), None) if description.task == "generate" else slice(len(ids))
                at = (row, number, span)
                arrays[IDS][at], arrays[MASK][at] = ids, 1
                if description.has_token_types:
                    arrays[TYPES][at] = window.type_ids
                if description.task == "answer":
                    in_context = np.equal(window.sequence_ids, 1)[:, None]
                    arrays[OFFSETS][at] = np.where(in_context, window.offsets, NOT_IN_CONTEXT)
        windows_axis = slice(None) if description.task == "answer" else 0
        return {name: arrays[name][:, windows_axis] for name in self._names}
