"""Triton's gRPC protocol, over one channel.

Protobuf serialises a request, except for the contents of its tensors, which are appended here as
length-delimited fields. Protobuf would copy them three times while it holds the GIL. At 4,096 rows
of a DLRM, appending them gives 1.5 to 2.2 times the rows a second (`hotrow bench client`).
"""

import io
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from hotrow.bundle.outputs import VERSION_PARAMETER, Outputs
from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import (
    MIN_BYTES_TO_RELEASE_GIL,
    Connection,
    Endpoint,
    RejectedError,
    SharedInputs,
    UnavailableError,
    deserialize,
    is_model_down,
    serialize,
)
from hotrow.common.triton_protocol import TRITON_TYPES, Json

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Without this, all channels share one socket and one reconnection backoff.
    ("grpc.use_local_subchannel_pool", 1),
]
_RETRYABLE = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
)


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


def _field_prefix(size: int) -> bytes:
    """Return the tag and the varint length that start an element of `raw_input_contents`."""
    length_delimited = 2
    prefix = [messages.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | length_delimited]
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


def _concatenate(parts: list[Any]) -> bytes:
    """gRPC takes only `bytes`. NumPy fills them without the GIL, which `bytes.join` would hold."""
    views = [np.frombuffer(part, np.uint8) for part in parts]
    size = sum(map(len, views))
    if size < MIN_BYTES_TO_RELEASE_GIL:
        return b"".join(parts)
    # A BytesIO that is the only owner of its bytes does not copy them, either in or out.
    message = io.BytesIO(bytes(size))
    np.concatenate(views, out=np.frombuffer(message.getbuffer(), np.uint8))
    return message.getvalue()


def _infer_request(model: str, inputs: Arrays, shared: SharedInputs | None) -> bytes:
    request = messages.ModelInferRequest(model_name=model)
    contents: list[Any] = []
    for position, (name, array) in enumerate(inputs.items()):
        tensor = request.inputs.add(
            name=name, datatype=TRITON_TYPES[array.dtype], shape=array.shape
        )
        if shared:
            tensor.parameters["shared_memory_region"].string_param = shared.region
            tensor.parameters["shared_memory_byte_size"].int64_param = array.nbytes
            tensor.parameters["shared_memory_offset"].int64_param = shared.offsets[position]
        else:
            data = serialize(array)
            contents += [_field_prefix(data.nbytes), data]
    return _concatenate([request.SerializeToString(), *contents])


class GrpcConnection(Connection):
    RECONNECTS_SILENTLY = True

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

    def infer(self, model: str, inputs: Arrays, shared: SharedInputs | None) -> tuple[Outputs, str]:
        reply = self._call(self._infer, _infer_request(model, inputs, shared))
        outputs = {
            tensor.name: deserialize(tensor.datatype, tuple(tensor.shape), raw, 0)[0]
            for tensor, raw in zip(reply.outputs, reply.raw_output_contents, strict=True)
        }
        parameter = reply.parameters.get(VERSION_PARAMETER)
        version = None if parameter is None else parameter.int64_param
        return Outputs.of(outputs, version), reply.model_version

    def index(self) -> list[Json]:
        return list(self._request("RepositoryIndex").get("models", []))

    def metadata(self, model: str) -> Json:
        return self._request("ModelMetadata", name=model)

    def config(self, model: str, version: str) -> Json:
        return dict(self._request("ModelConfig", name=model, version=version)["config"])

    def statistics(self, model: str) -> list[Json]:
        return list(self._request("ModelStatistics", name=model).get("model_stats", []))

    def regions(self) -> list[str]:
        return list(self._request("SystemSharedMemoryStatus").get("regions", {}))

    def register(self, region: str, size: int) -> None:
        self._request("SystemSharedMemoryRegister", name=region, key=f"/{region}", byte_size=size)

    def unregister(self, region: str) -> None:
        self._request("SystemSharedMemoryUnregister", name=region)

    def close(self) -> None:
        self._channel.close()

    def _request(self, method: str, **fields: object) -> Json:
        """Return the reply as in HTTP, except that zeros are omitted and int64s are strings."""
        request = getattr(messages, f"{method}Request")(**fields)
        reply = self._call(getattr(self._stub, method), request)
        return dict(MessageToDict(reply, preserving_proto_field_name=True))

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, timeout=self._seconds_left(), metadata=self._headers)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise self._timeout_error() from None
            may_pass = error.code() in _RETRYABLE or is_model_down(error.details() or "")
            kind = UnavailableError if may_pass else RejectedError
            raise kind(f"{self.endpoint.url}: {error.details()} ({error.code().name})") from None
