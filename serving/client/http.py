"""`hotrow.Client`: binary tensors over kept-alive HTTP."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any, Self

import numpy as np
import tritonclient.http as triton
from geventhttpclient.response import HTTPParseError
from numpy.typing import ArrayLike
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

from hotrow.common.errors import HotrowError
from hotrow.hps_config.signature import Arrays, Signature


def _spec(tensor: dict[str, Any]) -> dict[str, Any]:
    dtype = np.dtype(triton_to_np_dtype(tensor["datatype"])).name
    return {"name": tensor["name"], "dtype": dtype, "shape": tensor["shape"]}


class Client:
    """Scores through a Triton server at `url`, which is HOST:PORT of its HTTP service.

    `model` may be left out when the server has only one. Threads may share a client.
    """

    def __init__(self, url: str, model: str | None = None, *, timeout: float = 60.0) -> None:
        self._url, self._timeout = url.removeprefix("http://").rstrip("/"), timeout
        host, _, port = self._url.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise HotrowError(f"url: found {url!r}, expected HOST:PORT, such as localhost:8000")
        self._connections = threading.local()
        with self._connection() as server:
            ready = [
                m["name"] for m in server.get_model_repository_index() if m.get("state") == "READY"
            ]
            if model not in ready and (model is not None or len(ready) != 1):
                wanted = "exactly one, or the name of one" if model is None else repr(model)
                raise HotrowError(f"{self._url}: found models {ready}, expected {wanted}")
            self.model: str = model or ready[0]
            metadata, config = (
                server.get_model_metadata(self.model),
                server.get_model_config(self.model),
            )
        self._signature = Signature.model_validate(
            {side: [_spec(tensor) for tensor in metadata[side]] for side in ("inputs", "outputs")}
        )
        self._max_batch: int = config["max_batch_size"] or 2**31
        self.parameters: dict[str, str] = {
            name: value["string_value"] for name, value in config["parameters"].items()
        }
        """The `parameters` of the model's config.pbtxt."""

    def predict(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """Score any number of rows, in as many requests as the model's batch limit needs."""
        return self._signature.run_in_batches(inputs, self._max_batch, self._infer)

    def close(self) -> None:
        """Drop the connections. A later call would open new ones."""
        self._connections = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _infer(self, inputs: Arrays) -> Arrays:
        tensors = [
            triton.InferInput(
                name, list(array.shape), np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array)
            for name, array in inputs.items()
        ]
        with self._connection() as server:
            reply = server.infer(self.model, tensors)
        return {spec.name: reply.as_numpy(spec.name).copy() for spec in self._signature.outputs}

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        # tritonclient's connections belong to the thread that opened them.
        local = self._connections
        try:
            if not hasattr(local, "server"):
                local.server = triton.InferenceServerClient(
                    self._url, connection_timeout=self._timeout, network_timeout=self._timeout
                )
            yield local.server
        except InferenceServerException as error:
            raise HotrowError(f"{self._url}: {error.message()}") from None
        except (OSError, HTTPException, HTTPParseError, ValueError) as error:
            raise HotrowError(
                f"{self._url}: found no answer from Triton's HTTP service ({error}); "
                "is `hotrow serve` running, with that --http-port?"
            ) from None
