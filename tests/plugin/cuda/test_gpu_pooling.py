"""Bags of every length in one launch, written into columns of a wider matrix."""

import numpy as np
import pytest
import torch

from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from support.gpu import poisoned, request, stream, summing
from support.tables import DEFAULT, STORAGES, assert_pooled, assert_same_bits, make_case

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("width", [5, 8, 128, 328])
def test_a_sum_depends_only_on_its_bag(tmp_path, width, storage):
    random = np.random.default_rng(width)
    lengths = random.permutation([*random.choice([0, 1, 1, 2, 9, 70], 300), 256, 257, 3000, 700])
    offsets = np.concatenate([[0], lengths.cumsum()])
    weights, found = random.random(offsets[-1], np.float32), []
    for share in (0, 1):
        (tmp_path / str(share)).mkdir()
        case = make_case(tmp_path / str(share), 500, width, storage, gpucacheper=share)
        table, keys = case.open(), case.queries(offsets[-1])
        found.append(table.lookup(keys, 0, Bags.of(keys, "mean", offsets, weights, None)))
    assert_same_bits(found[0], found[1])
    assert_pooled(found[0], case.pooled(keys, offsets, "mean", weights), 0)
    for bag in np.argsort(lengths)[[-1, -3, -4, -5, 150]]:
        own = slice(offsets[bag], offsets[bag + 1])
        alone = Bags.of(keys[own], "mean", [0, lengths[bag]], weights[own], None)
        assert_same_bits(table.lookup(keys[own], 0, alone)[0], found[0][bag])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    ("combiner", "width"), [("sum", 128), ("mean", 128), ("mean", 40), ("sqrtn", 8)]
)
def test_equal_bags_give_the_bits_that_offsets_give(tmp_path, storage, combiner, width):
    case = make_case(tmp_path, 500, width, storage, np.arange(500), gpucacheper=1)
    table, random = case.open(), np.random.default_rng(0)
    for bags, length in [(9000, 1), (9000, 3), (77, 100), (5, 256)]:
        keys = random.integers(500, size=(bags, length))
        keys.flat[70::1500] = 500  # A few tiles have an absent key, and their neighbours have none.
        offsets, flat = np.arange(bags + 1) * length, keys.ravel()
        found = table.lookup(flat, 0, Bags.of(keys, combiner, None, None, None))
        # Integer rows' biases are summed apart from their codes, so both sums grow with the bag.
        assert_pooled(found, case.pooled(flat, offsets, combiner, None), 0, 1e-5 * length)
        with_offsets = Bags.of(flat, combiner, offsets, None, None)
        assert_same_bits(found, table.lookup(flat, 0, with_offsets))


@pytest.mark.parametrize("first_column", [8, 3])
@pytest.mark.parametrize("rows", [7, 9000])
def test_lookups_write_their_own_columns_and_no_others(tmp_path, rows, first_column):
    case = make_case(tmp_path, 1 << 16, 16, "fp16", np.arange(1 << 16), gpucacheper=1)
    table = case.open()
    cache, sizes = table.cache(0), (1, 3, 300 if rows < 100 else 12)
    out, keys = poisoned(rows, 64), [case.queries(rows * size, size) for size in sizes]
    on_gpu = [torch.tensor(each, device="cuda") for each in keys]
    requests = [
        _native.LookupRequest(
            cache,
            own.data_ptr(),
            True,
            len(own),
            out[:, first_column + 16 * number :].data_ptr(),
            False,
            summing(rows) if number else _native.Pooling(),
            0,
            0,
            out_stride=64,
        )
        for number, own in enumerate(on_gpu)
    ]
    _native.lookup_many_async(requests, stream())
    found = out.cpu().numpy()
    expected = [case.expected(each).reshape(rows, -1, 16).sum(1) for each in keys]
    assert_pooled(found[:, first_column : first_column + 48], np.concatenate(expected, 1), 0)
    assert np.isnan(found[:, :first_column]).all() and np.isnan(found[:, first_column + 48 :]).all()
    counters, every = cache.counters(), np.concatenate(keys)
    present = int(((every >= 0) & (every < 1 << 16)).sum())
    assert (counters.hits, counters.misses, counters.absent) == (present, 0, len(every) - present)


def test_a_large_call_gives_each_kind_of_request_its_kernel(tmp_path):
    """Two storages have equal bags, one width suits only the general kernel, and one is copied."""
    kinds = [(16, "fp16", 5), (24, "int8", 9), (5, "fp32", 2), (16, "fp32", 0), (8, "fp16", 3)]
    requests, checks, bags = [], [], 5000
    for number, (width, storage, length) in enumerate(kinds):
        case = make_case(tmp_path / str(number), 300, width, storage)
        keys = case.queries((bags, max(length, 1)))
        on_gpu, out = torch.tensor(keys).cuda(), poisoned(bags, width)
        requests.append(request(case.open().cache(0), on_gpu, out, length and summing(bags)))
        checks.append((on_gpu, out, case.expected(keys).sum(1)))
    _native.lookup_many_async(requests, stream())
    for _, out, expected in checks:
        assert_pooled(out.cpu().numpy(), expected, 0)


def test_the_bags_of_padding_rows_are_not_read(tmp_path):
    case = make_case(tmp_path, 300, 16)
    cache, keys, out = case.open().cache(0), case.queries((64, 9)), poisoned(64, 16)
    on_gpu, live = torch.tensor(keys).cuda(), torch.tensor([37], dtype=torch.int32).cuda()
    _native.lookup_many_async([request(cache, on_gpu, out, summing(64), live)], stream())
    assert_pooled(out[:37].cpu().numpy(), case.expected(keys[:37]).sum(1), 0)
    assert (out[37:] == 9 * DEFAULT).all()
    counters = cache.counters()
    assert counters.hits + counters.misses + counters.absent == 37 * 9


@pytest.mark.parametrize(("width", "length"), [(128, 7), (16, 0), (5, 3), (8, 300)])
def test_fp8_codes_are_those_of_the_fp16_result(tmp_path, width, length):
    case = make_case(tmp_path, 300, width, "int8")
    cache, keys = case.open().cache(0), torch.tensor(case.queries((99, max(length, 1)))).cuda()
    pooling, wide = length and summing(99), poisoned(99, width, dtype=torch.float16)
    codes = poisoned(99, width).to(torch.float8_e4m3fn)
    scale = torch.tensor(2.0**-6, dtype=torch.float16).cuda()
    narrow = request(cache, keys, codes, pooling, fp8_scale=scale.data_ptr())
    _native.lookup_many_async([request(cache, keys, wide, pooling), narrow], stream())
    scaled = wide.float() / scale
    assert scaled.abs().max() > 448
    assert torch.equal(codes.float(), scaled.clamp(-448, 448).to(codes.dtype).float())
