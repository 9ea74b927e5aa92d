"""A served model's metadata and statistics, as the server reports them."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any, get_args

import numpy as np

from hotrow.bundle.shared_rows import predict_rows
from hotrow.bundle.signature import DYNAMIC, Arrays, DataType, Signature, split
from hotrow.client.transports.base import Connection
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import (
    ITEM_KEY_PARAMETER,
    MAX_ROWS_PARAMETER,
    NUMPY_TYPES,
    SHARED_PARAMETER,
    Json,
)
from hotrow.features.encoding.encoder import FEATURES_PARAMETER, Encoding

_NO_LIMIT = 2**31


def _spec(tensor: Json, url: str) -> Json:
    dtype = NUMPY_TYPES[tensor["datatype"]].name if tensor["datatype"] in NUMPY_TYPES else None
    if dtype not in ("object", *get_args(DataType)):
        raise HotrowError(
            f"{url}: the tensor {tensor['name']} is {tensor['datatype']}, but this client supports "
            f"only {', '.join(get_args(DataType))}"
        )
    return {
        "name": tensor["name"],
        "dtype": "string" if dtype == "object" else dtype,
        "shape": list(map(int, tensor.get("shape", []))),
    }


def _with_an_axis(value: Any) -> Any:
    is_scalar = np.isscalar(value) or getattr(value, "ndim", None) == 0
    return np.reshape(value, 1) if is_scalar else value


def is_ensemble_step(name: str) -> bool:
    """Whether a Triton model is one step of a text model, which callers do not use directly."""
    return re.fullmatch(r".+\.\d+\.(tokenise|model|answer)", name) is not None


class ServedModel:
    """The newest version of a model that a server has."""

    def __init__(self, connection: Connection, name: str) -> None:
        metadata, url = connection.metadata(name), connection.endpoint.url
        self.version = str(max(map(int, metadata["versions"])))
        config = connection.config(name, self.version)
        self.is_batched = bool(config.get("max_batch_size"))
        """Whether rows may be split and joined. A dynamic first axis alone does not prove it."""
        specs = {side: [_spec(t, url) for t in metadata[side]] for side in ("inputs", "outputs")}
        self.parameters: dict[str, str] = {
            key: value.get("string_value", "")
            for key, value in config.get("parameters", {}).items()
        }
        shared = json.loads(self.parameters.get(SHARED_PARAMETER, "[]"))
        self.signature = Signature.model_validate(
            {**specs, "independent_rows": self.is_batched, "shared": shared}
        )
        self.item_key = self.parameters.get(ITEM_KEY_PARAMETER, "")
        """The input by which the server looks up the items' features, or "" if it holds none."""
        self.identity = [self.parameters.get(key, "") for key in ("bundle_id", "frozen_tables")]
        """Identifies the model across servers, which may give it different version numbers."""
        self.features = self.parameters.get(FEATURES_PARAMETER, "")
        """The model's features.json, or "" if it was not trained on raw columns."""
        self.max_batch: int = config.get("max_batch_size") or int(
            self.parameters.get(MAX_ROWS_PARAMETER, _NO_LIMIT)
        )
        # An ensemble has no instances or batches of its own, so those of its main step are used.
        steps = [
            step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", [])
        ]
        self.scoring_model = next(
            (s for s in steps if is_ensemble_step(s) and s.endswith(".model")), name
        )
        if self.scoring_model != name:
            config = connection.config(self.scoring_model, self.version)
        self.instances: int = sum(
            int(self.parameters.get("workers", group["count"])) * max(1, len(group.get("gpus", [])))
            for group in config.get("instance_group", [])
        )
        # hotrow's own backend has its settings in the parameters, and Triton's in the config.
        joins = self.parameters.get("dynamic_batching") == "1" or "dynamic_batching" in config
        self.has_dynamic_batching = self.is_batched and joins
        self._row_layout = [
            (spec.name, np.dtype(spec.dtype), tuple(spec.shape[1:]))
            for spec in self.signature.inputs
            if spec.dtype != "string"  # Strings always get the full check.
        ]
        self.can_coalesce = self.is_batched and not any(
            DYNAMIC in spec.shape[1:] for spec in (*self.signature.inputs, *self.signature.outputs)
        )
        """Whether any two calls can be concatenated into one request."""

    @functools.cached_property
    def encoding(self) -> Encoding:
        """Only a model that has `features` has one."""
        return Encoding.parse(self.features, "the served model's features")

    def statistics(self, connection: Connection) -> "Statistics":
        return Statistics.of(connection.statistics(self.scoring_model))

    def conform(self, inputs: Mapping[str, Any]) -> tuple[Arrays, int | None]:
        """Check the inputs. Return them with their row count, which is None if not batched."""
        # Arrays of the right types and shapes skip the full check, which would take longer than
        # all the rest of a coalesced call.
        if self.is_batched and len(inputs) == len(self._row_layout) == len(self.signature.inputs):
            arrays, rows = {}, None
            for name, dtype, row_shape in self._row_layout:
                array = inputs.get(name)
                if type(array) is not np.ndarray or array.dtype != dtype or not array.ndim:
                    break
                rows = len(array) if rows is None else rows
                if array.shape != (rows, *row_shape):
                    break
                arrays[name] = array
            else:
                return arrays, rows
        # Triton has no scalars, so it declares the shape [1] for one.
        if ones := [s.name for s in self.signature.inputs if s.shape == [1] and s.name in inputs]:
            inputs = {**inputs, **{name: _with_an_axis(inputs[name]) for name in ones}}
        arrays = self.signature.conform(inputs)
        if not self.is_batched:
            return arrays, None
        return arrays, len(next(iter(arrays.values())))

    def predict_rows(
        self, rows: Arrays, infer_all: Callable[[list[Arrays]], list[Arrays]]
    ) -> Arrays:
        """Score a table's rows with a model that has shared inputs."""
        # The server does not say whether candidates interact, but a trained model's never do.
        return predict_rows(self.signature, rows, infer_all, are_independent=bool(self.features))

    def requests(self, arrays: Arrays, rows: int | None) -> list[Arrays]:
        """Split the result of `conform` into requests within the model's batch limit."""
        return [arrays] if rows is None else split(arrays, rows, self.max_batch)


@dataclass(frozen=True)
class Statistics:
    """A server's totals for all its clients. Subtract two to cover the time between them."""

    requests: int = 0
    rows: int = 0
    batches: int = 0
    queue_seconds: float = 0.0
    server_seconds: float = 0.0
    """Both times are summed over the requests, and this one includes the time in the queue."""

    @classmethod
    def of(cls, versions: Iterable[Json]) -> "Statistics":
        total = cls()
        for version in versions:
            stages = version["inference_stats"]
            total += cls(
                int(stages["success"].get("count", 0)),
                int(version.get("inference_count", 0)),
                int(version.get("execution_count", 0)),
                int(stages["queue"].get("ns", 0)) / 1e9,
                int(stages["success"].get("ns", 0)) / 1e9,
            )
        return total

    @property
    def mean_batch(self) -> float:
        return self.rows / max(1, self.batches)

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "Statistics") -> "Statistics":
        return Statistics(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))
