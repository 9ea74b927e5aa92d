"""The client's own transports, beside the same client on the libraries that they replace.

The model takes a DLRM's inputs and does almost nothing, so that the transport is what counts.
"""

import http.client
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
from tritonclient.grpc import service_pb2

from hotrow.benchmarks.measure.report import Result
from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.client.transports.base import Connection, Endpoint, SharedInputs, deserialize
from hotrow.client.transports.grpc import GrpcConnection
from hotrow.client.transports.http import HttpConnection, Message, Response
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import TRITON_TYPES
from hotrow.graph_surgery.convert import convert
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving

_MODEL, _TABLE_ROWS, _MAX_BATCH = "first_key", 2000, 4096
_GRAPH = """<ir_version: 8, opset_import: ["": 17]>
    first_key (int64[N, 26] keys, float[N, 13] dense) => (float[N, 1] y)
    <int64 zero = {0}, int64[1] zeros = {0}> {
        key = Gather<axis = 1>(keys, zero)
        row = Gather(table, key)
        number = Gather<axis = 1>(dense, zeros)
        y = Add(row, number) }"""
_CALLERS, _ROUNDS, _SECONDS = 8, 9, 0.6


class _HttpClientConnection(HttpConnection):
    """Sends the same request with the standard library's `http.client`."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._library = http.client.HTTPConnection(endpoint.host, endpoint.port, timeout=60)

    def _send_and_receive(self, message: Message) -> tuple[int, Response]:
        text = message[0].partition(b"\r\n\r\n")[2]
        body = [text, *(tensor.data.cast("B") for tensor in message[1:])]
        sizes = {
            "Content-Length": str(sum(map(len, body))),
            "Inference-Header-Content-Length": str(len(text)),
        }
        self._library.request("POST", f"/v2/models/{_MODEL}/infer", body, sizes)
        reply, response = self._library.getresponse(), Response()
        response.on_body(reply.read())
        response.json_bytes = int(reply.headers["Inference-Header-Content-Length"])
        return reply.status, response

    def close(self) -> None:
        self._library.close()


class _ProtobufConnection(GrpcConnection):
    """Leaves the whole request to protobuf, as tritonclient does."""

    def infer(self, model: str, inputs: Arrays, shared: SharedInputs | None) -> tuple[Outputs, str]:
        request = service_pb2.ModelInferRequest(model_name=model)
        for name, array in inputs.items():
            request.inputs.add(name=name, datatype=TRITON_TYPES[array.dtype], shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
        reply = self._call(self._stub.ModelInfer, request)
        (output,), (raw,) = reply.outputs, reply.raw_output_contents
        array, _ = deserialize(output.datatype, tuple(output.shape), raw, 0)
        return Outputs({output.name: array}), reply.model_version


def _write_bundle(scratch: Path) -> Bundle:
    """Each row of the table holds its own key."""
    model = onnx.parser.parse_model(_GRAPH)
    table = np.arange(_TABLE_ROWS, dtype=np.float32)[:, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, scratch / f"{_MODEL}.onnx")
    with writing_bundle(scratch / _MODEL) as draft:
        convert(scratch / f"{_MODEL}.onnx", draft, name=_MODEL, max_batch=_MAX_BATCH)
    return Bundle.open(scratch / _MODEL)


def _measure(connections: list[Connection], inputs: Arrays) -> tuple[float, float]:
    """Return the rows a second, and this process's microseconds of CPU time for each request."""
    expected = inputs["keys"][:, :1].astype(np.float32).tobytes()
    started, cpu_started = time.monotonic(), time.process_time()

    def send_for_a_while(connection: Connection) -> int:
        connection.deadline = started + 60
        requests = 0
        while time.monotonic() < started + _SECONDS:
            outputs, _ = connection.infer(_MODEL, inputs, None)
            if outputs["y"].tobytes() != expected:
                raise HotrowError(f"{type(connection).__name__} gave a wrong answer")
            requests += 1
        return requests

    with ThreadPoolExecutor(len(connections)) as pool:
        requests = sum(pool.map(send_for_a_while, connections))
    rate = requests * len(inputs["keys"]) / (time.monotonic() - started)
    return rate, (time.process_time() - cpu_started) / requests * 1e6


def _compare(
    url: str, kinds: list[Callable[[Endpoint], Connection]], rows: int
) -> list[tuple[float, float]]:
    """Return the medians of `_measure` for each kind of connection. The kinds alternate."""
    keys = np.random.default_rng(0).integers(_TABLE_ROWS, size=(rows, 26))
    inputs: Arrays = {"keys": keys, "dense": np.zeros((rows, 13), np.float32)}
    with ExitStack() as stack:
        pools = [
            [stack.enter_context(closing(kind(Endpoint.parse(url)))) for _ in range(_CALLERS)]
            for kind in kinds
        ]
        rounds = [[_measure(pool, inputs) for pool in pools] for _ in range(_ROUNDS)]
    return [
        (statistics.median(rate for rate, _ in own), statistics.median(cpu for _, cpu in own))
        for own in zip(*rounds, strict=True)
    ]


def client_transports(scratch: Path) -> Iterator[Result]:
    options = ServeOptions(Address.unused(), drain_seconds=0)
    with serving([_write_bundle(scratch)], options) as server:
        transports = [
            ("HTTP", server.address.url, HttpConnection, "http.client", _HttpClientConnection),
            ("gRPC", server.address.grpc_url, GrpcConnection, "protobuf", _ProtobufConnection),
        ]
        for transport, rows in itertools.product(transports, (512, _MAX_BATCH)):
            protocol, url, ours, library_name, library = transport
            (rate, cpu), (library_rate, library_cpu) = _compare(url, [ours, library], rows)
            yield Result(
                f"client, {protocol}, batch {rows:,}, {_CALLERS} threads",
                rate,
                "rows/s",
                library_rate,
                library_name,
                details={"CPU us a request": cpu, f"with {library_name}": library_cpu},
            )
