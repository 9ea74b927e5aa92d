"""fp8.json, which says which of a bundle's layers work in FP8, and how large their inputs get."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CALIBRATION
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.hps_config.fields import Count

_Magnitude = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class CalibratedLayer(Document):
    name: str
    """The name of the product's output in the graph. It is only for people to read."""
    weights: str
    """A digest of the layer's weights, by which it is found."""
    largest_input: _Magnitude
    error: _Magnitude
    """The outputs' error with only this layer in FP8, as a fraction of their standard deviation."""
    is_fp8: bool


class Calibration(Document):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    graph_checksum: str
    rows: Count
    error: _Magnitude
    """The outputs' error with all the chosen layers in FP8."""
    layers: list[CalibratedLayer]

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        path = bundle.weights_folder / CALIBRATION
        remedy = "run `hotrow engine --precision fp8 --data ROWS` on rows like those it will score"
        if not path.is_file():
            raise HotrowError(f"{bundle.folder}: fp8 needs a calibration; {remedy}")
        calibration = cls.read(path)
        if calibration.graph_checksum != bundle.graph_checksum:
            raise HotrowError(f"{path}: found a calibration of another model; {remedy}")
        return calibration

    @property
    def ranges(self) -> dict[str, float]:
        """The largest input of each layer that works in FP8, by the digest of its weights."""
        return {layer.weights: layer.largest_input for layer in self.layers if layer.is_fp8}

    def __str__(self) -> str:
        chosen = sum(layer.is_fp8 for layer in self.layers)
        lines = [
            f"calibrated on {self.rows:,} rows: {chosen} of {len(self.layers)} layers work in fp8, "
            f"with an error of {self.error:.1%} of the outputs' standard deviation"
        ]
        lines += [
            f"  {layer.name} stays in fp16; in fp8, it alone gives an error of {layer.error:.1%}"
            for layer in self.layers
            if not layer.is_fp8
        ]
        return "\n".join(lines)
