"""A bundle as a model of Triton's Python backend. Only Triton's stub can import this.

Tensors cross by DLPack alone. Under NumPy 2, the stub's NumPy conversions give wrong inputs and
empty outputs without any error.
"""

import itertools
import json
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from hotrow.common.errors import HotrowError
from hotrow.hps_config.signature import Arrays, join_batches
from hotrow.serving.runtimes.choice import load

_DLPACK_CPU = (1, 0)


class _Exported:
    """A Triton tensor behind the protocol that `np.from_dlpack` speaks."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return self._tensor.to_dlpack()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


def _to_numpy(tensor: Any) -> NDArray[Any]:
    return np.from_dlpack(_Exported(tensor))


def _to_triton(name: str, array: NDArray[Any]) -> Any:
    return triton.Tensor.from_dlpack(name, np.require(array, requirements=["C", "W"]).__dlpack__())


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        for sample in (np.array([[2**62 + 1, -3]]), np.array([[0.25], [-7]], np.float32)):
            if not np.array_equal(_to_numpy(_to_triton("sample", sample)), sample):
                raise HotrowError(f"this Triton corrupts tensors under NumPy {np.__version__}")
        config = json.loads(arguments["model_config"])
        settings = {key: value["string_value"] for key, value in config["parameters"].items()}
        on_gpu = arguments["model_instance_kind"] == "GPU"
        self._joins_requests = config["max_batch_size"] > 0
        self._runtime = load(
            settings["bundle"],
            settings["runtime"],
            device=int(arguments["model_instance_device_id"]) if on_gpu else None,
            precision=settings["precision"],
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        batches = [{t.name(): _to_numpy(t) for t in request.inputs()} for request in requests]
        if self._joins_requests and len(batches) > 1:
            try:
                return self._answer_together(batches)
            except HotrowError:
                pass  # Find out below which request is at fault.
        return [self._answer(batch) for batch in batches]

    def finalize(self) -> None:
        # The stub exits without collecting objects, and a cache saves its hot keys as it goes.
        del self._runtime

    def _answer_together(self, batches: list[Arrays]) -> list[Any]:
        outputs = self._runtime.predict(join_batches(batches))
        bounds = np.cumsum([0, *(len(next(iter(batch.values()))) for batch in batches)])
        return [
            self._response({name: array[first:last] for name, array in outputs.items()})
            for first, last in itertools.pairwise(bounds)
        ]

    def _answer(self, batch: Arrays) -> Any:
        try:
            return self._response(self._runtime.predict(batch))
        except HotrowError as error:
            return triton.InferenceResponse(error=triton.TritonError(str(error)))

    @staticmethod
    def _response(outputs: Arrays) -> Any:
        return triton.InferenceResponse([_to_triton(name, a) for name, a in outputs.items()])
