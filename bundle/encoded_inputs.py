"""Describes how a graph's inputs are made from the raw ones that callers send, such as strings."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from hotrow.bundle.signature import TensorSpec
from hotrow.common.document import Document

_Word = Annotated[int, Field(ge=0, lt=2**64)]


class Source(Document):
    """One raw input, and the function that is applied to each of its elements."""

    input: str
    function: Literal["copy", "farmhash", "siphash", "log_id", "log_bag", "standardise"]
    salt: Annotated[list[_Word], Field(min_length=2, max_length=2)] | None = None
    """SipHash's key."""
    seed: _Word | None = None
    """For a log's ids: the hash's state after the column's name."""
    item: Annotated[int, Field(ge=0)] | None = None
    """If it is set, only this place on the input's last axis is read."""
    mean: float | None = None
    deviation: float | None = None
    limit: float | None = None
    missing: float | None = None


class EncodedInput(TensorSpec):
    """One of the graph's inputs. Without sources, it is the raw input of the same name.

    The sources are interleaved: along a new last axis if this input has one axis more than they
    have, and otherwise along their own last axis.
    """

    sources: list[Source] = Field(default_factory=list)
    examples: list[str] = Field(default_factory=list)
    """Some strings that the model knows, from which requests are made up."""


def names_in_graph(raw_names: Sequence[str], encoded: Sequence[EncodedInput]) -> list[str]:
    """Name the graph's inputs that are made from these raw ones."""
    if not encoded:
        return list(raw_names)
    return [e.name for e in encoded if (e.sources[0].input if e.sources else e.name) in raw_names]
