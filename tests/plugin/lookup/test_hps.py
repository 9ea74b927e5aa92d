from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotrow
from hotrow.plugin import _native
from support.tables import assert_same_bits, make_case, model_entry, write_config


def test_models_and_configurations_coexist(tmp_path):
    first, second = make_case(tmp_path / "a", seed=1), make_case(tmp_path / "b", width=3, seed=2)
    both = write_config(
        tmp_path / "both.json", model_entry("a/table", 16, model="x"), model_entry("b/table", 3)
    )
    one, two = hotrow.HPS(both), hotrow.HPS(str(first.config))
    keys = np.concatenate([first.queries(50), second.queries(50)])
    assert_same_bits(one.lookup(keys, "x", 0), first.expected(keys))
    assert_same_bits(one.lookup(keys.tolist(), "m", 0), second.expected(keys))
    assert_same_bits(two.lookup(keys.view(np.uint64)[::2], "m", 0), first.expected(keys[::2]))


def test_fp16_output(tmp_path):
    case = make_case(tmp_path)
    keys = case.queries((4, 5))
    found = hotrow.HPS(case.config).lookup(keys, "m", 0, dtype="float16")
    assert_same_bits(found, case.expected(keys).astype(np.float16))


def test_a_table_larger_than_host_memory_names_the_bytes_and_the_setting(tmp_path):
    (tmp_path / "t").mkdir()
    for name, size in (("key", 8 * 10**8), ("emb_vector", 4 * 16384 * 10**8)):
        with (tmp_path / "t" / name).open("wb") as sparse:
            sparse.truncate(size)
    with pytest.raises(
        hotrow.HotrowError, match=r"allocate 67\d{11} bytes.*embedding_storage_per_table"
    ):
        hotrow.HPS(write_config(tmp_path / "c.json", model_entry("t", 16384)))


def test_pooled_lookup(tmp_path):
    case = make_case(tmp_path)
    keys, weights = case.queries(5), np.float32([1, 2, 3, 4, 5])
    found = hotrow.HPS(case.config).lookup_pooled(
        keys, "m", 0, combiner="mean", offsets=[0, 2, 5], weights=weights
    )
    np.testing.assert_allclose(found, case.pooled(keys, [0, 2, 5], "mean", weights), 1e-5, 1e-6)


def test_threads_share_an_instance(tmp_path):
    case = make_case(tmp_path)
    hps, batches = hotrow.HPS(case.config), [case.queries(100 * n, seed=n) for n in range(32)]
    with ThreadPoolExecutor(8) as pool:
        for keys, found in zip(
            batches, pool.map(lambda k: hps.lookup(k, "m", 0), batches), strict=True
        ):
            assert_same_bits(found, case.expected(keys))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda hps: hps.lookup([1], "other", 0), "no model named 'other', expected one of m"),
        (lambda hps: hps.lookup([1], "m", -1), "found table_id -1 .* expected 0 to 0"),
        (lambda hps: hps.lookup([1], "m", 0.5), "found table_id 0.5"),
        (lambda hps: hps.lookup([1], "m", 0, "cuda:0"), "device_id: found 'cuda:0'"),
        (lambda hps: hps.lookup([1], "m", 0, dtype="fp16"), "dtype: found fp16"),
        (lambda hps: hps.lookup_pooled([[1, 2], [3]], "m", 0), "keys: expected rows of equal"),
        (lambda hps: hps.lookup_pooled([[1], [3]], "m", 0, weights=[[1], []]), "weights: expected"),
        (lambda hps: hps.lookup([1.0], "m", 0), "found float64, expected integers"),
        (lambda hps: hps.lookup_pooled([1], "m", 0), r"expected \[bags, size\]"),
        (lambda hps: hps.lookup_pooled([[1]], "m", 0, combiner="max"), "combiner: found 'max'"),
        (lambda hps: hps.lookup_pooled([1], "m", 0, offsets=[0, 2]), "run from 0 to 1"),
        (lambda hps: hps.lookup_pooled([1], "m", 0, offsets=[0, 5, 1]), "never decrease"),
        (lambda hps: hps.lookup_pooled([[1]], "m", 0, weights=[1]), "weights: found shape"),
    ],
)
def test_bad_arguments_are_named(tmp_path, call, cause):
    with pytest.raises(hotrow.HotrowError, match=cause):
        call(hotrow.HPS(make_case(tmp_path).config))


def test_counters_need_a_gpu_cache(tmp_path):
    with pytest.raises(hotrow.HotrowError, match="m has no GPU cache"):
        hotrow.HPS(make_case(tmp_path, gpucache=False).config).counters("m", 0)


def test_a_version_1_hot_key_list(fixtures, tmp_path):
    assert _native.read_hot_keys(str(fixtures / "hot_keys_v1")).tolist() == [7, -1, 2**40]
    _native.write_hot_keys(str(tmp_path), np.array([7, -1, 2**40]))
    assert (tmp_path / "hot_keys").read_bytes() == (
        fixtures / "hot_keys_v1" / "hot_keys"
    ).read_bytes()
    (tmp_path / "hot_keys").write_bytes(b"HOTKEYS\2")
    with pytest.raises(hotrow.HotrowError, match="version byte 1"):
        _native.read_hot_keys(str(tmp_path))


def test_keys_may_be_read_only_but_the_output_may_not(tmp_path):
    case = make_case(tmp_path)
    hps, out = hotrow.HPS(case.config), np.empty((3, 16), np.float32)
    keys = np.frombuffer(case.keys[:3].tobytes(), np.int64)
    hps.lookup_fromdlpack(keys, out, "m", 0)
    assert_same_bits(out, case.rows[:3])
    out.flags.writeable = False
    with pytest.raises(hotrow.HotrowError, match="out_tensor is a read-only"):
        hps.lookup_fromdlpack(keys, out, "m", 0)
