"""Binary tensors over one gRPC channel."""

import functools
import io
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import (
    Connection,
    Endpoint,
    Placed,
    RejectedError,
    UnavailableError,
    from_wire,
    to_wire,
)
from hotrow.common.triton_protocol import TRITON_TYPES, Json

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Otherwise all channels share one socket, and one record of when to try it again.
    ("grpc.use_local_subchannel_pool", 1),
]
_RETRYABLE = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
)
# Below this, to get the GIL back would take longer than the copy.
_LONG_COPY_BYTES = 1 << 18

Layout = tuple[tuple[str, np.dtype[Any], tuple[int, ...], int], ...]
"""Each input's name, type, shape and size in bytes."""


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


def _raw_input_prefix(size: int) -> bytes:
    """Protobuf's tag and length for one of `raw_input_contents`, which it would copy thrice."""
    prefix = [messages.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2]
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


@functools.lru_cache(256)
def _description(model: str, layout: Layout, placed: Placed | None) -> bytes:
    """A request without its tensors' contents."""
    request = messages.ModelInferRequest(model_name=model)
    for position, (name, dtype, shape, size) in enumerate(layout):
        tensor = request.inputs.add(name=name, datatype=TRITON_TYPES[dtype], shape=shape)
        if placed:
            tensor.parameters["shared_memory_region"].string_param = placed.region
            tensor.parameters["shared_memory_byte_size"].int64_param = size
            tensor.parameters["shared_memory_offset"].int64_param = placed.offsets[position]
    return bytes(request.SerializeToString())


def _joined(parts: list[Any]) -> bytes:
    """gRPC takes only `bytes`. NumPy fills them without the GIL, which `bytes.join` would keep."""
    views = [np.frombuffer(part, np.uint8) for part in parts]
    if (size := sum(map(len, views))) < _LONG_COPY_BYTES:
        return b"".join(parts)
    message = io.BytesIO(bytes(size))  # As their only owner, it copies them neither in nor out.
    np.concatenate(views, out=np.frombuffer(message.getbuffer(), np.uint8))
    return message.getvalue()


class GrpcConnection(Connection):
    RECONNECTS_UNSEEN = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        target = f"{endpoint.host}:{endpoint.port}"
        if tls := endpoint.tls:
            credentials = grpc.ssl_channel_credentials(
                _read(tls.authority), _read(tls.client_key or tls.client), _read(tls.client)
            )
            self._channel = grpc.secure_channel(target, credentials, _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        self._stub = GRPCInferenceServiceStub(self._channel)
        self._infer = self._channel.unary_unary(
            "/inference.GRPCInferenceService/ModelInfer",
            response_deserializer=messages.ModelInferResponse.FromString,
        )
        self._headers = [(name.lower(), value) for name, value in endpoint.headers.items()]

    def infer(self, model: str, inputs: Arrays, placed: Placed | None) -> tuple[Arrays, str]:
        layout = tuple((name, a.dtype, a.shape, a.nbytes) for name, a in inputs.items())
        parts: list[Any] = [_description(model, layout, placed)]
        for array in () if placed else map(to_wire, inputs.values()):
            parts += [_raw_input_prefix(array.nbytes), array]
        reply = self._call(self._infer, _joined(parts))
        outputs = {
            tensor.name: from_wire(tensor.datatype, tuple(tensor.shape), raw, 0)[0]
            for tensor, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }
        return outputs, reply.model_version

    def index(self) -> list[Json]:
        return list(self._ask("RepositoryIndex").get("models", []))

    def metadata(self, model: str) -> Json:
        return self._ask("ModelMetadata", name=model)

    def config(self, model: str, version: str) -> Json:
        return dict(self._ask("ModelConfig", name=model, version=version)["config"])

    def statistics(self, model: str) -> list[Json]:
        return list(self._ask("ModelStatistics", name=model).get("model_stats", []))

    def regions(self) -> list[str]:
        return list(self._ask("SystemSharedMemoryStatus").get("regions", {}))

    def register(self, region: str, size: int) -> None:
        self._ask("SystemSharedMemoryRegister", name=region, key=f"/{region}", byte_size=size)

    def unregister(self, region: str) -> None:
        self._ask("SystemSharedMemoryUnregister", name=region)

    def close(self) -> None:
        self._channel.close()

    def _ask(self, method: str, **fields: object) -> Json:
        """As HTTP would answer, but that zeros are left out and 64-bit numbers are text."""
        request = getattr(messages, f"{method}Request")(**fields)
        reply = self._call(getattr(self._stub, method), request)
        return dict(MessageToDict(reply, preserving_proto_field_name=True))

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, timeout=self._seconds_left(), metadata=self._headers)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise self._too_late() from None
            kind = UnavailableError if error.code() in _RETRYABLE else RejectedError
            raise kind(f"{self.endpoint.url}: {error.details()} ({error.code().name})") from None
