"""The first and last steps of a text ensemble. Each answers a list of Triton's requests."""

import time
from collections import deque
from pathlib import Path

from hotrow.bundle.signature import Arrays
from hotrow.text.answers import Answers
from hotrow.text.description import Description
from hotrow.text.tokens import Tokeniser

_RECENT_SECONDS = 0.25


class TokeniseStep:
    """Pads each request to the longest of the last `neighbours` recent requests.

    Triton batches only requests of one shape, so this lets them share a batch.
    """

    def __init__(self, folder: Path, description: Description, neighbours: int) -> None:
        self._signature, self._tokeniser = description.signature, Tokeniser(folder, description)
        self._recent: deque[tuple[float, int]] = deque(maxlen=neighbours)

    def answer(self, batches: list[Arrays]) -> list[Arrays]:
        requests = [self._tokeniser.split(self._signature.conform(batch)) for batch in batches]
        lengths, now = list(map(self._tokeniser.length_for, requests)), time.monotonic()
        earlier = [length for then, length in self._recent if now - then < _RECENT_SECONDS]
        self._recent.extend((now, length) for length in lengths)
        common = max(lengths + earlier)
        return [self._tokeniser.pad(rows, common) for rows in requests]


class AnswerStep:
    def __init__(self, folder: Path, description: Description) -> None:
        self._answers = Answers(folder, description)
        self._texts = {spec.name: spec for spec in description.signature.inputs}

    def answer(self, batches: list[Arrays]) -> list[Arrays]:
        return [
            self._answers(
                {n: self._texts[n].conform(x) if n in self._texts else x for n, x in batch.items()}
            )
            for batch in batches
        ]
