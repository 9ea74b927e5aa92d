"""The interface that every runtime implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Literal

from numpy.typing import ArrayLike

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.passes.precision import Precision as Precision

RuntimeName = Literal["auto", "tensorrt", "torch", "onnxruntime"]


class Runtime(ABC):
    """A loaded bundle. Threads may share one."""

    name: str
    device: int | None = None
    """The GPU that it runs on, or None for the CPU."""
    precision: Precision = "fp32"

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = with_batching_verdict(bundle)
        self._max_batch = bundle.config.max_batch_size

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Outputs:
        """Score any number of rows. Inputs and outputs are named as in the source model."""
        return Outputs(self._bundle.manifest.run_in_batches(inputs, self._max_batch, self._run))

    def predict_many(self, requests: Iterable[Mapping[str, ArrayLike]]) -> list[Outputs]:
        """Score several requests, in as few batches as the runtime can, as a server would."""
        return [self.predict(inputs) for inputs in requests]

    def describe(self) -> str:
        place = "the CPU" if self.device is None else f"GPU {self.device}"
        narrow = "" if self.precision == "fp32" else f" in {self.precision}"
        return f"{self.name} runtime on {place}{narrow}"

    def trace(self, inputs: Arrays) -> Arrays:
        """Score checked inputs, and return the outputs with any intermediate tensors available."""
        return self.predict(inputs)

    @abstractmethod
    def _run(self, inputs: Arrays) -> Arrays:
        """Score checked, contiguous inputs. A batched model gets 1 to `_max_batch` rows."""
