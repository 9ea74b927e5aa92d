"""What our models of Triton's Python backend share. Only Triton's stub can import this."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import triton_python_backend_utils as triton

from hotrow.bundle.outputs import VERSION_PARAMETER, Outputs
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.plugin._native import DeviceError, StoreError
from hotrow.serving.triton.stub.tensors import check_round_trip, to_numpy, to_triton


class Model(Protocol):
    def answer(self, requests: list[Arrays], /) -> Sequence[Arrays | HotrowError]:
        """The outputs for each request, or the error with which it alone fails."""


# These are no fault of the request, which may succeed later or on another server.
_TEMPORARY = (StoreError, DeviceError)


def _response(answer: Arrays | Exception) -> Any:
    if not isinstance(answer, Exception):
        tensors = [to_triton(name, out) for name, out in answer.items()]
        version = answer.version if isinstance(answer, Outputs) else None
        # In older releases of Triton, the Python backend cannot give a reply parameters.
        if version is not None and hasattr(triton.InferenceResponse, "parameters"):
            return triton.InferenceResponse(tensors, parameters={VERSION_PARAMETER: version})
        return triton.InferenceResponse(tensors)
    if isinstance(answer, _TEMPORARY):
        error = triton.TritonError(str(answer), triton.TritonError.UNAVAILABLE)
    elif isinstance(answer, HotrowError):
        error = triton.TritonError(str(answer), triton.TritonError.INVALID_ARG)
    else:
        error = triton.TritonError(repr(answer), triton.TritonError.INTERNAL)
    return triton.InferenceResponse(error=error)


class Backend(ABC):
    _model: Model

    @abstractmethod
    def open(self, arguments: dict[str, str], config: dict[str, Any], view: Path) -> None:
        """Sets `_model`."""

    def initialize(self, arguments: dict[str, str]) -> None:
        check_round_trip()
        config = json.loads(arguments["model_config"])
        view = Path(arguments["model_repository"], config["parameters"]["view"]["string_value"])
        self.open(arguments, config, view.resolve())

    def execute(self, requests: list[Any]) -> list[Any]:
        batches = [{t.name(): to_numpy(t) for t in request.inputs()} for request in requests]
        return self._answer(batches)

    def _answer(self, batches: list[Arrays]) -> list[Any]:
        try:
            return list(map(_response, self._model.answer(batches)))
        except Exception as error:
            if len(batches) == 1 or isinstance(error, StoreError):
                return [_response(error) for _ in batches]
            # Halving finds the requests at fault, which then fail alone.
            half = len(batches) // 2
            return self._answer(batches[:half]) + self._answer(batches[half:])
