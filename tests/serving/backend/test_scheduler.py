"""The native backend's queue, in a real Triton. Stopping the model's store holds its one worker."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from support.graphs import save_model, to_bundle, weights
from support.serving import IN_ROCKSDB, lookup_bundle, scrape
from support.tables import merge_json
from support.waiting import eventually, frozen

TABLE, SMALL = weights(5000, 4), weights(5, 4)
GRAPH = """(int64[N, L] k, int64[N, L] kind) => (float[N, L, 4] y, float[N, L, 4] rows) {
    rows = Gather(t, k) other = Gather(small, kind) y = Add(rows, other) }"""
OVERRIDES = ServeOverrides("onnxruntime").with_settings(instances=1, max_wait_ms=60_000)


class Served:
    def __init__(self, server, bundle, client):
        self.server, self.bundle, self.client = server, bundle, client
        self.pool, self._unused_keys = ThreadPoolExecutor(32), iter(range(100, len(TABLE)))

    def reload(self, **settings):
        overrides = OVERRIDES.with_settings(**settings)
        self.server.models.load(deploy_bundle(self.bundle, overrides, self.server.capabilities))

    def inputs(self, rows=1, length=2, kind=1):
        """The keys are new, so that only the store has them."""
        keys = np.fromiter(self._unused_keys, np.int64, rows * length).reshape(rows, length)
        arrays = {"k": keys, "kind": np.full_like(keys, kind)}
        given = [triton.InferInput(n, a.shape, "INT64") for n, a in arrays.items()]
        return keys, [each.set_data_from_numpy(arrays[each.name()]) for each in given]

    def send(self, rows=1, length=2, kind=1, **options):
        """Returns a future of "right", or of the error's status and message."""
        keys, inputs = self.inputs(rows, length, kind)

        def call():
            try:
                reply = self.client.infer("m", inputs, **options)
            except InferenceServerException as error:
                return f"{error.status()}: {error.message()}"
            np.testing.assert_array_equal(reply.as_numpy("y"), TABLE[keys] + SMALL[kind])
            return "right"

        return self.pool.submit(call)

    def metric(self, name):
        return sum(sample.value for sample in scrape(self.server.address) if sample.name == name)

    def wait_for_queue(self, length):
        """The gauge lags the queue, so wait for 0 before counting new requests."""
        eventually(lambda: self.metric("hotrow_requests_waiting") == length)

    def statistics(self):
        return self.client.get_inference_statistics("m").model_stats[0]

    @contextlib.contextmanager
    def worker_held(self):
        """Yields a request that waits behind the one that holds the worker."""
        listings = Path("/proc/self/task").glob("*/children")
        children = [pid for listing in listings for pid in listing.read_text().split()]
        (store,) = (
            p for p in children if b"pipelines.store" in Path(f"/proc/{p}/cmdline").read_bytes()
        )
        self.wait_for_queue(0)
        with frozen(int(store)):
            # They cannot be joined, so one runs and the other waits.
            first_two = [self.send(length=7), self.send(length=9)]
            self.wait_for_queue(1)
            yield first_two


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    pytest.importorskip("rocksdict")
    ensure_triton()
    source = save_model(tmp_path_factory.mktemp("queue"), GRAPH, t=TABLE, small=SMALL)
    folder = to_bundle(source, min_rows=100, max_batch=8)[0]
    merge_json(folder / "hps.json", **IN_ROCKSDB, store_timeout_ms=120_000)
    bundle, address = Bundle.open(folder, ["stores"]), Address.unused()
    with (
        serving([bundle], ServeOptions(address, OVERRIDES, drain_seconds=0)) as server,
        triton.InferenceServerClient(f"{address.host}:{address.grpc_port}") as client,
    ):
        yield Served(server, bundle, client)


@pytest.fixture
def served(started):
    """A new version, whose statistics start from zero."""
    started.reload()
    return started


def results(calls):
    return [call.result() for call in calls]


def test_waiting_requests_are_joined_by_shape_up_to_the_limit(served):
    with served.worker_held() as first_two:
        calls = [served.send(rows=2, length=length) for length in (2, 3) * 4]
        served.wait_for_queue(9)
    assert results(first_two + calls) == ["right"] * 10
    eventually(lambda: served.statistics().inference_stats.success.count == 10)
    eventually(lambda: sum(b.batch_size * b.compute_infer.count for b in batches(served)) == 18)
    assert served.statistics().execution_count < 10
    assert max(each.batch_size for each in batches(served)) <= 8
    # The time in our queue is what the autoscaler reads.
    assert served.statistics().inference_stats.queue.ns > 8 * 1_000_000


def batches(served):
    return served.statistics().batch_stats


def test_nothing_is_joined_without_dynamic_batching(served):
    served.reload(dynamic_batching=False)
    with served.worker_held() as first_two:
        calls = [served.send() for _ in range(4)]
        served.wait_for_queue(5)
    assert results(first_two + calls) == ["right"] * 6
    eventually(lambda: served.statistics().execution_count == 6)


def test_a_preferred_size_ends_the_delay(served):
    served.reload(queue_delay_us=2**31 - 1, preferred_batch_sizes=[3])
    assert results([served.send() for _ in range(3)]) == ["right"] * 3
    eventually(lambda: [each.batch_size for each in batches(served)] == [3])


def test_a_bad_request_fails_alone(served):
    kinds = [1, 2, 99, 3, -77, 4, 0]
    with served.worker_held():
        calls = [served.send(kind=kind) for kind in kinds]
        served.wait_for_queue(1 + len(kinds))
    for kind, result in zip(kinds, results(calls), strict=True):
        assert result.startswith("right" if abs(kind) < 5 else "StatusCode.INVALID_ARGUMENT")


def test_past_the_count_requests_are_refused_at_once(served):
    served.reload(max_queue=2)
    refused = served.metric("hotrow_requests_refused_total")
    with served.worker_held() as first_two:
        assert "UNAVAILABLE: model 'm' is overloaded: its queue holds 2" in served.send().result()
        assert served.metric("hotrow_requests_refused_total") == refused + 1
    assert results(first_two) == ["right"] * 2


def test_no_request_waits_past_the_limit(served):
    served.reload(max_wait_ms=700)
    with served.worker_held() as first_two:
        assert "overloaded: the request waited for more than 700 ms" in served.send().result()
    assert sorted(result[:22] for result in results(first_two)) == [
        "StatusCode.UNAVAILABLE",
        "right",
    ]


def test_once_the_pace_is_known_a_hopeless_request_is_refused_on_arrival(served):
    served.reload(max_wait_ms=1500)
    with served.worker_held() as first_two:
        # This batch takes as long as a request may wait, and leaves another one waiting.
        assert "waited for more" in served.send().result()
        served.wait_for_queue(0)
        left_waiting = served.send()
        served.wait_for_queue(1)
    results([*first_two, left_waiting])
    with served.worker_held():
        later = [served.send(length=length) for length in range(1, 7)]
        assert any("would wait for more than 1500 ms" in result for result in results(later))


def test_a_requests_own_timeout_is_honoured(served):
    with served.worker_held() as first_two:
        assert "UNAVAILABLE: the request's timeout expired" in served.send(timeout=1000).result()
    assert results(first_two) == ["right"] * 2


def test_a_cancelled_request_leaves_the_queue(served):
    with served.worker_held() as first_two:
        call = served.client.async_infer("m", served.inputs()[1], lambda result, error: None)
        served.wait_for_queue(2)
        call.cancel()
        served.wait_for_queue(1)
    assert results(first_two) == ["right"] * 2
    eventually(lambda: served.statistics().inference_count == 2)


def test_only_the_outputs_that_were_asked_for_are_sent(served):
    keys, inputs = served.inputs()
    reply = served.client.infer("m", inputs, outputs=[triton.InferRequestedOutput("rows")])
    assert reply.as_numpy("y") is None
    np.testing.assert_array_equal(reply.as_numpy("rows"), TABLE[keys])


def test_compiled_code_is_served_and_swapped_with_no_python_process(tmp_path, compiling):
    bundles = [Bundle.open(lookup_bundle(tmp_path / str(n), TABLE * n, scale=n)) for n in (1, 2)]
    overrides, keys = ServeOverrides("torch"), np.arange(66).reshape(33, 2)
    with (
        serving(bundles[:1], ServeOptions(Address.unused(), overrides)) as server,
        hotrow.Client(server.address.url) as client,
    ):
        np.testing.assert_array_equal(client.predict({"k": keys})["y"], TABLE[keys])
        server.models.load(deploy_bundle(bundles[1], overrides, server.capabilities))
        np.testing.assert_array_equal(client.predict({"k": keys})["y"], 4 * TABLE[keys])
        process = Path("/proc", str(server.triton.process.pid))
        assert "libhotrow_torch_" in (process / "maps").read_text()
        assert not any(listing.read_text() for listing in process.glob("task/*/children"))
    assert server.triton.process.returncode == 0
