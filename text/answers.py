"""Post-processing: turns the graph's outputs into labels, spans or completions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.text.description import NEW_IDS, OFFSETS, POOLED, Description
from hotrow.text.tokens import NOT_IN_CONTEXT, read_tokenizer

MAX_ANSWER_TOKENS = 30


def strings(values: Sequence[str]) -> NDArray[Any]:
    return np.array(values, object).reshape(-1, 1)


def _softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(shares / shares.sum(axis=-1, keepdims=True))


def best_span(
    starts: NDArray[Any], ends: NDArray[Any], offsets: NDArray[Any]
) -> tuple[float, int, int]:
    """Return the probability and character range of the likeliest span in any window.

    The logits have the shape [windows, tokens].
    """
    best = (0.0, 0, 0)
    for start_logits, end_logits, places in zip(starts, ends, offsets, strict=True):
        tokens = np.flatnonzero(places[:, 0] != NOT_IN_CONTEXT)
        if tokens.size == 0:
            continue
        # The first token stands for "not in this window", and takes its share of the probability.
        first, last = (_softmax(x[[0, *tokens]])[1:] for x in (start_logits, end_logits))
        spans = np.tril(np.triu(np.outer(first, last)), MAX_ANSWER_TOKENS - 1)
        start, end = np.unravel_index(spans.argmax(), spans.shape)
        if spans[start, end] > best[0]:
            best = (
                float(spans[start, end]),
                int(places[tokens[start], 0]),
                int(places[tokens[end], 1]),
            )
    return best


def span_outputs(contexts: Sequence[str], spans: Sequence[tuple[float, int, int]]) -> Arrays:
    table = np.array(spans, np.float64).reshape(-1, 3)
    return {
        "score": table[:, :1].astype(np.float32),
        "answer": strings(
            [c[start:end] for c, (_, start, end) in zip(contexts, spans, strict=True)]
        ),
        "start": table[:, 1:2].astype(np.int64),
        "end": table[:, 2:].astype(np.int64),
    }


def label_outputs(labels: Sequence[str], probabilities: NDArray[Any]) -> Arrays:
    return {
        "score": probabilities.max(axis=1, keepdims=True).astype(np.float32),
        "label": strings([labels[i] for i in probabilities.argmax(axis=1)]),
        "probabilities": probabilities.astype(np.float32),
    }


class Answers:
    def __init__(self, folder: Path, description: Description) -> None:
        self._description = description
        self._tokenizer = read_tokenizer(folder) if description.task == "generate" else None

    def __call__(self, values: Arrays) -> Arrays:
        """`values` has the graph's outputs, the tokens' offsets and the caller's inputs."""
        description = self._description
        if self._tokenizer is not None:
            ids = [row[row >= 0].tolist() for row in values[NEW_IDS]]
            return {"completion": strings(self._tokenizer.decode_batch(ids))}
        if description.task == "answer":
            parts = (values[name] for name in ("start_logits", "end_logits", OFFSETS))
            return span_outputs(list(values["context"].flat), list(map(best_span, *parts)))
        if description.task == "classify":
            logits = values["logits"]
            if description.labels_exclude_each_other:
                return label_outputs(description.labels, _softmax(logits))
            sigmoid = 0.5 + 0.5 * np.tanh(logits / 2)  # This form cannot overflow.
            return label_outputs(description.labels, sigmoid)
        return {"embedding": values[POOLED]}
