"""Names a model's inputs and outputs after their places in its arguments and its result."""

from collections import Counter
from collections.abc import Collection, Sequence

Place = tuple[str | int, ...]
"""The parameter's name, and then each key, field or position that leads to a tensor."""


def _join(parts: Place) -> str:
    return "_".join(map(str, parts))


def input_names(places: Sequence[Place]) -> list[str]:
    """Use the last key, with any positions after it. Names that would clash get the whole place."""
    short = [
        _join(place[max(at for at, part in enumerate(place) if isinstance(part, str)) :])
        for place in places
    ]
    counts = Counter(short)
    return [n if counts[n] == 1 else _join(p) for n, p in zip(short, places, strict=True)]


def output_names(places: Sequence[Place]) -> list[str]:
    named = [
        place if any(isinstance(part, str) for part in place) else ("output", position)
        for position, place in enumerate(places)
    ]
    return input_names(named)


def unlike_inputs(output: str, inputs: Collection[str]) -> str:
    """ONNX has one namespace for inputs and outputs."""
    return f"{output}_output" if output in inputs else output
