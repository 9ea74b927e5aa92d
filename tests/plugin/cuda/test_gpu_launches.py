"""What only device-side callers can ask for."""

from pathlib import Path

import numpy as np
import pytest
import torch

import hotrow
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from support.gpu import look_up, poisoned, request, stream, summing
from support.tables import (
    DEFAULT,
    STORAGES,
    assert_pooled,
    assert_same_bits,
    make_case,
    model_entry,
    write_config,
)

pytestmark = pytest.mark.gpu
# A fifth of the rows cached and no admission thread, whose launches racecheck can lose track of.
FIXED = {"embedding_cache_type": "uvm"}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("width", [3, 128])
@pytest.mark.parametrize("misalignment", [0, 1])
def test_int32_keys_and_fp16_output_write_their_rows_and_nothing_else(
    tmp_path, storage, width, misalignment
):
    case = make_case(
        tmp_path, keys=[*range(-200, 200), -(2**31), 2**31 - 1], width=width, storage=storage
    )
    keys = case.queries(501).astype(np.int32)
    room = poisoned(501 * width + 16, dtype=torch.float16)
    out = room[8 + misalignment :][: 501 * width]
    look_up(case.open().cache(0), torch.tensor(keys).cuda(), out)
    assert_same_bits(out.cpu().numpy(), case.expected(keys).astype(np.float16).ravel())
    assert room.isnan().sum() == 16


@pytest.mark.parametrize("jobs", [2, 5, 131])
def test_mixed_tables_in_one_call(tmp_path, jobs):
    kinds = [(1, "fp32"), (128, "fp16"), (33, "int8"), (16, "bf16"), (21, "int4")]
    cases = [
        make_case(tmp_path / storage, 300, width, storage, **FIXED) for width, storage in kinds
    ]
    caches = [case.open().cache(0) for case in cases]
    requests, checks = [], []
    for job in range(jobs):
        case, bags = cases[job % 5], job * 7 % 13
        keys, pooling = case.queries(bags * 5, seed=job), None
        expected = case.expected(keys)
        if job % 3 == 2:
            pooling = summing(bags)
            expected = case.pooled(keys, range(0, len(keys) + 1, 5), "sum")
        on_gpu, out = torch.tensor(keys).cuda(), poisoned(*expected.shape)
        requests.append(request(caches[job % 5], on_gpu, out, pooling))
        checks.append((on_gpu, out, expected, pooling))
    _native.lookup_many_async(requests, stream())
    for _, out, expected, pooling in checks:
        if pooling:
            assert_pooled(out.cpu().numpy(), expected, 0)
        else:
            assert_same_bits(out.cpu().numpy(), expected)


def test_a_graph_replays_with_new_keys_and_skips_its_padding(tmp_path):
    case = make_case(tmp_path, 5000)
    cache, out = case.open().cache(0), poisoned(64, 26, 16)
    keys, live = (
        torch.zeros(64, 26, dtype=torch.int64).cuda(),
        torch.zeros(1, dtype=torch.int32).cuda(),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _native.lookup_many_async([request(cache, keys, out, live=live)], stream())
    for rows in (64, 1, 37):
        queries = case.queries((64, 26), seed=rows)
        keys.copy_(torch.tensor(queries))
        live.fill_(rows)
        graph.replay()
        assert_same_bits(out[:rows].cpu().numpy(), case.expected(queries[:rows]))
        assert (out[rows:] == DEFAULT).all()
    counters = cache.counters()
    assert counters.hits + counters.misses + counters.absent == (64 + 1 + 37) * 26
    assert counters.misses > 0


def test_a_table_and_an_output_past_2_to_the_31_elements(tmp_path):
    rows, width = 2**21 + 3000, 1024
    (tmp_path / "t").mkdir()
    np.arange(rows).tofile(tmp_path / "t" / "key")
    vectors = np.memmap(tmp_path / "t" / "emb_vector", np.float32, "w+", shape=(rows, width))
    marked = np.r_[:1000, rows - 6000 : rows]  # The rest of the file is a hole.
    vectors[marked] = np.random.default_rng(0).standard_normal((len(marked), width))
    entry = model_entry("t", width, gpucacheper=0.9995)
    table = Table.open(write_config(tmp_path / "c.json", entry), "m", 0)
    assert_same_bits(table.lookup(marked), np.array(vectors[marked]))
    out = look_up(table.cache(0), torch.arange(rows).cuda(), poisoned(rows, width))
    assert_same_bits(out[torch.tensor(marked)].cpu().numpy(), np.array(vectors[marked]))
    assert not out[1000:-6000].any()
    assert table.cache(0).counters().misses > 0


def test_running_out_of_gpu_memory_names_the_bytes_and_the_setting(tmp_path):
    table = make_case(tmp_path, 2**18, 1024, gpucacheper=1.0).open()
    hog = _native.DeviceBuffer(0, torch.cuda.mem_get_info()[0] - 2**29)
    with pytest.raises(hotrow.HotrowError, match=r"out of memory: .*gpucacheper") as refusal:
        table.cache(0)
    del hog
    plan = table.cache(0).plan
    assert plan.capacity == 2**18
    assert f": {plan.total_bytes} bytes wanted" in str(refusal.value)


def test_a_failure_to_pin_names_the_bytes_and_the_setting(tmp_path):
    before = set(Path("/proc/self/maps").read_text().splitlines())
    table = make_case(tmp_path).open()
    added = set(Path("/proc/self/maps").read_text().splitlines()) - before
    (start,) = (int(line.split("-")[0], 16) for line in added if "memfd:hotrow" in line)
    torch.cuda.cudart().cudaHostRegister(start, 4096, 0)  # A range cannot be pinned twice.
    with pytest.raises(hotrow.HotrowError, match=f"cannot pin {table.host.bytes} bytes.*ulimit -l"):
        table.cache(0)
    torch.cuda.cudart().cudaHostUnregister(start)
    assert table.cache(0).plan.capacity == 200


def test_a_gpu_that_is_not_there_is_named(tmp_path):
    with pytest.raises(hotrow.HotrowError, match="found GPU 99, expected"):
        make_case(tmp_path).open().cache(99)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("slots", "width"), [(26, 128), (31, 200), (1, 8), (7, 16), (16, 33), (2, 1024)]
)
@pytest.mark.parametrize(
    ("dtype", "portable"),
    [(torch.float16, False), (torch.float16, True), (torch.float32, False)],
    ids=["tensor-cores", "portable-fp16", "fp32"],
)
def test_the_fused_interaction(tmp_path, storage, slots, width, dtype, portable):
    case, n, batch = make_case(tmp_path, 500, width, storage, **FIXED), slots + 1, 37
    cache, random = case.open().cache(0), np.random.default_rng(0)
    columns = random.permutation(np.arange(-1, n * n + width))
    if slots % 2 == 0:  # A multiple of four columns takes the vectorised stores.
        columns = np.pad(columns, (0, -len(columns) % 4), constant_values=-1)
    keys = case.queries((batch, slots))
    dense = torch.tensor(random.standard_normal((batch, width))).to(dtype)
    stack = torch.cat([dense[:, None], torch.tensor(case.expected(keys)).to(dtype)], 1).double()
    sources = torch.cat([(stack @ stack.mT).flatten(1), dense.double(), torch.zeros(batch, 1)], 1)

    keys, dense, out = (
        torch.tensor(keys).cuda(),
        dense.cuda(),
        poisoned(batch + 1, len(columns), dtype=dtype),
    )
    half = dtype == torch.float16
    kernel = _native.Interaction(cache, slots, columns.tolist(), portable)
    kernel.run_async(
        keys.data_ptr(), True, dense.data_ptr(), out.data_ptr(), half, batch, 0, stream()
    )
    torch.testing.assert_close(
        out[:-1].cpu().double(),
        sources[:, columns],
        rtol=1e-3 if half else 1e-5,
        atol=2e-6 * width + 1e-4,
    )
    assert out[-1].isnan().all()
    counters = cache.counters()
    assert counters.hits + counters.misses + counters.absent == batch * slots
