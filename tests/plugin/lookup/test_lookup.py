"""The host table and the GPU cache against one NumPy reference, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotrow
from hotrow.common.errors import HotrowWarning
from hotrow.plugin.lookup.bags import Bags
from hotrow.plugin.lookup.table import Table
from support.tables import (
    DEFAULT,
    STORAGES,
    as_stored,
    assert_pooled,
    assert_same_bits,
    make_case,
    model_entry,
    write_config,
)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 16, 33, 100, 128, 257, 1023, 1024])
def test_every_width_and_storage(tmp_path, device, width, storage):
    case = make_case(tmp_path, 300, width, storage)
    keys = np.concatenate([case.keys, case.queries(205)])
    assert_same_bits(case.open().lookup(keys, device), case.expected(keys))


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 33, 100_003])
def test_every_batch_size(tmp_path, device, count):
    case = make_case(tmp_path, 50_000)
    keys = case.queries(count)
    assert_same_bits(case.open().lookup(keys, device), case.expected(keys))


KEYS = st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 3).map(lambda n: n << 32)


@given(st.lists(KEYS, min_size=1, max_size=60, unique=True), st.lists(KEYS, max_size=20))
def test_any_keys(tmp_path_factory, device, stored, others):
    case = make_case(tmp_path_factory.mktemp("any"), keys=stored, width=3, gpucacheper=0.5)
    keys = np.array([*stored, *others, 0], np.int64)
    assert_same_bits(case.open().lookup(keys, device), case.expected(keys))


@pytest.mark.parametrize("stride", [1, 2**32, 2**32 + 1, 2**45, 0x9E3779B97F4A7C15 - 2**64])
def test_evenly_spaced_keys(tmp_path, stride):
    case = make_case(tmp_path, keys=np.arange(200_000) * stride, width=1)
    assert_same_bits(case.open().lookup(case.keys), case.rows)


def open_table(folder, keys, vectors, **settings):
    hotrow.write_table(folder / "t", keys, vectors)
    top = {"supportlonglong": settings.pop("supportlonglong", True)}
    config = write_config(
        folder / "c.json", model_entry("t", np.shape(vectors)[1], **settings), **top
    )
    return Table.open(config, "m", 0)


@pytest.mark.parametrize("storage", ["fp32", "fp16", "bf16"])
def test_every_half_and_the_midpoints_between_them_round_as_numpy_does(tmp_path, device, storage):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate(
        [
            halves,
            middles,
            np.nextafter(middles, 0),
            np.nextafter(middles, 1e9),
            np.float32([np.inf, 1e-42]),
        ]
    )
    vectors, keys = np.stack([values, -values], axis=1), np.arange(len(values))
    table = open_table(tmp_path, keys, vectors, embedding_storage_per_table=[storage])
    assert_same_bits(table.lookup(keys, device), as_stored(vectors, storage))


@pytest.mark.parametrize(
    ("storage", "value"), [("fp16", 70_000), ("bf16", 3.4e38), ("int8", np.nan)]
)
def test_a_value_that_the_storage_cannot_hold_is_named(tmp_path, storage, value):
    with pytest.raises(
        hotrow.HotrowError, match=f"row 1 has a value outside the range of {storage}"
    ):
        open_table(tmp_path, [4, 5], [[1], [value]], embedding_storage_per_table=[storage])


def test_a_repeated_key_keeps_its_last_row(tmp_path, device):
    keys = np.random.default_rng(0).integers(3000, size=10_000)
    last = {key: row for row, key in enumerate(keys)}
    with pytest.warns(HotrowWarning, match=f"{len(keys) - len(last)} keys repeat"):
        table = open_table(tmp_path, keys, np.arange(len(keys))[:, None])
    assert table.lookup(np.array(list(last)), device)[:, 0].tolist() == list(last.values())


def test_32_bit_keys_may_be_signed_or_unsigned_and_are_never_truncated(tmp_path, device):
    table = open_table(tmp_path, [2**32 - 1, 5], [[1], [2]], supportlonglong=False)
    assert table.lookup(np.array([-1, 2**32 - 1, 5, 5 + 2**32]), device)[:, 0].tolist() == [
        1,
        1,
        2,
        DEFAULT,
    ]
    with pytest.raises(hotrow.HotrowError, match="found key 4294967296 in row 0"):
        open_table(tmp_path, [2**32], [[1]], supportlonglong=False)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("width", "storage"), [(1, "fp32"), (16, "fp16"), (37, "int8"), (128, "fp32"), (260, "bf16")]
)
def test_pooling(tmp_path, device, width, storage, weighted, combiner):
    case, random = make_case(tmp_path, 200, width, storage), np.random.default_rng(2)
    table, keys, padding = case.open(), case.queries(120), int(case.keys[0])
    keys[:10] = keys[25:30] = padding
    weights = random.random(120, np.float32) if weighted else None

    offsets = [0, 0, 1, 9, 17, 17, 50, 120, 120]
    bags = Bags.of(keys, combiner, offsets, weights, None)
    assert_pooled(
        table.lookup(keys, device, bags), case.pooled(keys, offsets, combiner, weights), device
    )

    padded = keys.reshape(12, 10)
    bags = Bags.of(padded, combiner, None, weights.reshape(12, 10) if weighted else None, padding)
    found = table.lookup(padded, device, bags)
    assert_pooled(found, case.pooled(keys, range(0, 121, 10), combiner, weights, padding), device)
    assert not found[0].any()


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_pooling_nothing(tmp_path, device, shape):
    keys = np.zeros(shape, np.int64)
    found = make_case(tmp_path).open().lookup(keys, device, Bags.of(keys, "mean", None, None, None))
    assert_same_bits(found, np.zeros((shape[0], 16), np.float32))
