"""What our models of Triton's Python backend share. Only Triton's stub can import this."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Protocol

import triton_python_backend_utils as triton

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.plugin._native import StoreError
from hotrow.serving.triton.stub.tensors import check_round_trip, to_numpy, to_triton


class Model(Protocol):
    def answer(self, batches: list[Arrays]) -> list[Arrays]: ...


def _failure(error: Exception) -> Any:
    if isinstance(error, StoreError):
        return triton.TritonError(str(error), triton.TritonError.UNAVAILABLE)
    if isinstance(error, HotrowError):
        return triton.TritonError(str(error), triton.TritonError.INVALID_ARG)
    return triton.TritonError(repr(error), triton.TritonError.INTERNAL)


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
            return [
                triton.InferenceResponse([to_triton(name, out) for name, out in outputs.items()])
                for outputs in self._model.answer(batches)
            ]
        except Exception as error:
            if len(batches) == 1 or isinstance(error, StoreError):
                return [triton.InferenceResponse(error=_failure(error)) for _ in batches]
            # Halving finds the requests at fault, which then fail alone.
            half = len(batches) // 2
            return self._answer(batches[:half]) + self._answer(batches[half:])
