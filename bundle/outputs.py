"""What a model gives for one request."""

from typing import Any, Self

from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays

VERSION_PARAMETER = "hotrow_version"
"""The parameter in which a server's reply gives `Outputs.version`."""


class Outputs(dict[str, NDArray[Any]]):
    """The output arrays, by name."""

    version: int | None = None
    """The one version of the tables and weights that gave them, if the runtime can tell."""

    @classmethod
    def of(cls, arrays: Arrays, version: int | None) -> Self:
        outputs = cls(arrays)
        outputs.version = version
        return outputs
