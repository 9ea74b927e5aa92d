"""Large pooled lookups that fetch their misses first."""

import numpy as np
import pytest
import torch

from hotrow.bundle.bundle import Bundle
from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.table import open_tables
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from support.gpu import poisoned, request, stream, summing
from support.graphs import save_model, to_bundle
from support.tables import assert_pooled, assert_same_bits, make_case

pytestmark = pytest.mark.gpu

BAGS, LENGTH = 4000, 11


def counted(cache):
    counters = cache.counters()
    return np.array([counters.hits, counters.misses, counters.absent])


@pytest.mark.parametrize(("width", "storage"), [(128, "int8"), (5, "fp16"), (328, "fp32")])
@pytest.mark.parametrize("index", ["gpu", "host", "none"])
def test_a_buffer_changes_neither_sums_nor_counters(tmp_path, index, width, storage):
    settings = {"keys": np.arange(1 << 16)} if index == "none" else {"index_placement": index}
    settings |= {"embedding_cache_type": "uvm", "gpucacheper": 0.6}
    case = make_case(tmp_path, 5000, width, storage, **settings)
    cache, misses = case.open().cache(0), _native.MissBuffer(smallest_table_bytes=0)
    keys = case.queries(BAGS * LENGTH)
    keys[:1000] = case.keys[-1]  # One miss that overflows its bin.
    on_gpu, weights = torch.tensor(keys).cuda(), torch.rand(len(keys), device="cuda")
    # These bags leave out keys at both ends.
    offsets = torch.randint(50, len(keys) - 50, (BAGS + 1,), device="cuda").sort().values
    mean = _native.Combiner.__members__["mean"]
    jagged = _native.Pooling(mean, BAGS, offsets.data_ptr(), weights.data_ptr(), int(keys[2000]))
    found, counts = [], []
    for buffer in (None, misses):
        before, out = counted(cache), poisoned(2, BAGS, width)
        requests = [
            request(cache, on_gpu, own, pooling)
            for own, pooling in zip(out, (summing(BAGS), jagged), strict=True)
        ]
        _native.lookup_many_async(requests, stream(), buffer)
        found.append(out.cpu())
        counts.append(counted(cache) - before)
    assert misses.bytes > 0
    assert torch.equal(*found)
    assert counts[0].tolist() == counts[1].tolist() and counts[0].all()
    assert_pooled(found[1][0].numpy(), case.expected(keys.reshape(BAGS, LENGTH)).sum(1), 0)


def test_a_graph_outlives_the_growth_of_its_buffer(tmp_path):
    case = make_case(tmp_path, 5000, gpucacheper=0.5)
    cache, misses = case.open().cache(0), _native.MissBuffer(smallest_table_bytes=0)
    keys = torch.zeros(10 * BAGS, LENGTH, dtype=torch.int64, device="cuda")
    out, graph = poisoned(10 * BAGS, 16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        small = request(cache, keys[:BAGS], out, summing(BAGS))
        _native.lookup_many_async([small], stream(), misses)
    captured_bytes = misses.bytes
    for seed in range(3):
        _native.lookup_many_async([request(cache, keys, out, summing(len(out)))], stream(), misses)
        queries = case.queries((BAGS, LENGTH), seed)
        keys[:BAGS] = torch.tensor(queries)
        graph.replay()
        assert_pooled(out[:BAGS].cpu().numpy(), case.expected(queries).sum(1), 0)
    assert 0 < captured_bytes < misses.bytes


@pytest.mark.parametrize(
    ("share", "bags", "smallest"), [(1, BAGS, 0), (0.5, 100, 0), (0.5, BAGS, 1 << 29)]
)
def test_lookups_that_would_not_gain_take_no_memory(tmp_path, share, bags, smallest):
    case, misses = make_case(tmp_path, 5000, gpucacheper=share), _native.MissBuffer(smallest)
    queries = case.queries((bags, LENGTH))
    keys, out = torch.tensor(queries).cuda(), poisoned(bags, 16)
    requests = [request(case.open().cache(0), keys, out, summing(bags))]
    _native.lookup_many_async(requests, stream(), misses)
    assert_pooled(out.cpu().numpy(), case.expected(queries).sum(1), 0)
    assert misses.bytes == 0


@pytest.mark.usefixtures("compiling")
def test_a_compiled_model_pools_a_table_that_is_large_enough_for_a_buffer(tmp_path):
    table = np.random.default_rng(0).random((1_100_000, 128), np.float32)
    text = """(int64[N, 20] k) => (float[N, 128] y) {
        rows = Gather(t, k) sums = ReduceSum<keepdims = 0>(rows, one) y = Neg(sums) }"""
    source = save_model(tmp_path, text, t=table, one=[1])
    folder, _ = to_bundle(source, cache_fraction=0.1, max_batch=8192)
    model = open_torch_runtime(Bundle.open(folder), 0, "fp32")
    assert isinstance(model, CompiledRuntime)
    (opened,) = open_tables(Bundle.open(folder))
    for seed, rows in enumerate((2000, 2000, 8000, 2000, 8000, 10)):
        keys = np.random.default_rng(seed).integers(len(table), size=(rows, 20))
        pooled = opened.lookup(keys.ravel(), 0, Bags.of(keys, "sum", None, None, None))
        assert_pooled(pooled, table[keys].sum(1), 0)
        assert_same_bits(model.predict({"k": keys})["y"], -pooled)
