"""Bags of every length in one launch, written into columns of a wider matrix."""

import numpy as np
import pytest
import torch

from hotrow.plugin import _native
from hotrow.plugin.lookup.bags import Bags
from support.gpu import poisoned, stream
from support.tables import STORAGES, assert_pooled, assert_same_bits, make_case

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
@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_equal_bags_give_the_bits_that_offsets_give(tmp_path, storage, combiner):
    case = make_case(tmp_path, 500, 128, storage, np.arange(500), gpucacheper=1)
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
    summing = _native.Pooling(_native.Combiner.__members__["sum"], rows, 0, 0, None)
    requests = [
        _native.LookupRequest(
            cache,
            own.data_ptr(),
            True,
            len(own),
            out[:, first_column + 16 * number :].data_ptr(),
            False,
            summing if number else _native.Pooling(),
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
