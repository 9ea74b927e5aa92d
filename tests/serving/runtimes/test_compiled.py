"""The torch runtime's compiled code, in the native executor."""

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.runtimes.compiling import code
from hotrow.serving.runtimes.compiling.program import lower_bundle
from hotrow.serving.runtimes.torch import CompiledRuntime, open_torch_runtime
from support.cli import hotrow as cli
from support.cli import hotrow_error
from support.graphs import assert_close, run_original, save_model, to_bundle, weights
from support.operator_cases import CASES, UNBATCHED_CASES, UNPROVED_CASES, save_all_cases, save_case
from support.serving import lookup_bundle
from support.waiting import eventually

pytestmark = pytest.mark.usefixtures("compiling")

# Two histories that must be equally long, of at most 60 items. The last two items are sliced off,
# the mean is divided by the length, and a small table stays in the graph.
SEQUENCES = """(int64[N, L] k, int64[N, M] kind, int64[N] group) => (float[N, 4] y, int64[N] q) {
    items = Gather(t, k) kinds = Gather(small, kind) both = Add(items, kinds)
    shape = Shape(k) length = Gather(shape, one) places = Slice(positions, zero, length, zero)
    placed = Add(both, places) recent = Slice(placed, minus_two, end, one)
    total = ReduceSum<keepdims = 0>(placed, one) last = ReduceSum<keepdims = 0>(recent, one)
    count = Cast<to = 1>(length) mean = Div(total, count) y = Add(mean, last)
    q = Div(hundred, group) }"""


def open_compiled(bundle, device, precision="fp32"):
    runtime = open_torch_runtime(Bundle.open(bundle), device, precision)
    assert isinstance(runtime, CompiledRuntime)
    return runtime


def sequence_model(folder, seed=0, rows=500):
    folder.mkdir(exist_ok=True)
    constants = {"zero": [0], "one": [1], "minus_two": [-2], "end": [2**63 - 1], "hundred": 100}
    tables = {"t": (rows, 4), "small": (5, 4), "positions": (60, 4)}
    constants |= {name: weights(*shape, seed=seed) for name, shape in tables.items()}
    source = save_model(folder, SEQUENCES, **constants)
    return source, to_bundle(source, min_rows=100, max_batch=64)[0]


def sequences(rows, length, seed=0):
    random = np.random.default_rng(seed)
    return {
        "k": random.integers(-500, 500, size=(rows, length)),
        "kind": random.integers(-5, 5, size=(rows, length)),
        "group": random.choice([-7, -1, 3], rows),
    }


@pytest.mark.parametrize(
    "cases", [CASES, pytest.param(UNPROVED_CASES, marks=pytest.mark.slow)], ids=["batched", "whole"]
)
def test_every_operator_compiles(tmp_path, device, caplog, cases):
    source = save_all_cases(tmp_path, cases)
    runtime = open_compiled(to_bundle(source)[0], device)
    for rows in (4, 40, 1, 40):
        inputs = {"k": np.random.default_rng(rows).integers(20, size=(rows, 3))}
        assert_close(runtime.predict(inputs), run_original(source, inputs))
    assert "ONNX Runtime" not in caplog.text


def test_any_size_runs_compiled_code(tmp_path, device, caplog):
    source, bundle = sequence_model(tmp_path)
    runtime, random = open_compiled(bundle, device), np.random.default_rng(0)
    for seed in range(60):
        inputs = sequences(random.choice([1, 2, 33, 150]), random.choice([2, 3, 47, 60]), seed)
        assert_close(runtime.predict(inputs), run_original(source, inputs))
    assert "ONNX Runtime" not in caplog.text


def test_sizes_that_break_a_guard_get_the_source_models_answer(tmp_path, device, caplog):
    source, bundle = sequence_model(tmp_path)
    runtime = open_compiled(bundle, device)
    broadcast = sequences(3, 7) | {"kind": np.array([[1], [2], [3]])}
    for inputs in (broadcast, sequences(3, 1)):
        assert_close(runtime.predict(inputs), run_original(source, inputs))
    for inputs in (sequences(3, 61), sequences(3, 7) | {"kind": np.zeros((3, 8), int)}):
        with pytest.raises(hotrow.HotrowError, match="broadcast"):
            runtime.predict(inputs)
    eventually(lambda: "ONNX Runtime runs such requests" in caplog.text)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("kind", 5, "out of range"), ("kind", -(2**62), "out of range"), ("group", 0, "by zero")],
)
def test_a_bad_value_fails_its_own_request_only(tmp_path, device, name, value, cause):
    source, bundle = sequence_model(tmp_path)
    runtime, bad, good = open_compiled(bundle, device), sequences(7, 3), sequences(5, 3)
    bad[name][-1] = value
    for _ in range(3):
        with pytest.raises(hotrow.HotrowError, match=cause):
            runtime.predict(bad)
        assert_close(runtime.predict(good), run_original(source, good))


def test_new_weights_and_a_larger_table_need_no_compiling(tmp_path, device, monkeypatch):
    open_compiled(sequence_model(tmp_path / "today")[1], device)
    monkeypatch.delattr(code, "run_isolated")
    source, bundle = sequence_model(tmp_path / "tomorrow", seed=1, rows=777)
    inputs = sequences(9, 5)
    assert_close(open_compiled(bundle, device).predict(inputs), run_original(source, inputs))


def test_whatever_changes_the_code_changes_the_fingerprint(tmp_path):
    bodies = [
        "y = Softmax<axis = 1>(x)",
        "y = Softmax<axis = 2>(x)",
        "y = Slice(x, zero, last, last)",
        "y = Slice(x, one, last, last)",
        "y = Gather<axis = 1>(x, one)",
        "y = Gather<axis = 1>(x, two)",
        "y = Pow(x, high)",
        "y = Pow(x, step)",
        "e = Exp(x) y = Sub(x, e)",
        "e = Exp(x) y = Sub(e, x)",
        "y = MatMul(x, w)",
        "y = MatMul(x, w2)",
    ]
    found = []
    for body in bodies:
        bundle = Bundle.open(to_bundle(save_case(tmp_path, body, 3))[0])
        found.append(lower_bundle(bundle, "fp32", None).fingerprint())
    found.append(lower_bundle(bundle, "fp16", None).fingerprint())
    assert len(set(found)) == len(found)


def test_a_shape_that_depends_on_values_runs_uncompiled_and_says_so(tmp_path, caplog):
    source = save_case(tmp_path, *UNBATCHED_CASES[1])
    bundle, inputs = to_bundle(source)[0], {"k": np.array([[3, 9, 4]])}
    assert_close(hotrow.load(bundle, "torch").predict(inputs), run_original(source, inputs))
    assert "runs uncompiled: the shape or the course of its Range depends on values" in caplog.text
    assert "cannot compile it: the shape" in hotrow_error("engine", bundle, "--runtime=torch")


@pytest.mark.slow
def test_the_engine_command_compiles_into_the_cache(tmp_path):
    bundle = lookup_bundle(tmp_path, weights(50, 4))
    assert "/build/cache/hotrow/compiled/graph-" in cli("engine", bundle, "--runtime=torch")
    assert "only --precision" in hotrow_error("engine", bundle, "--runtime=torch", "--max-batch=4")


def test_a_missing_compiler_is_named(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "there is no C++ compiler" in hotrow_error("engine", bundle, "--runtime=torch")


def test_code_is_never_loaded_from_a_folder_that_others_can_write(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "hotrow" / "compiled").mkdir(parents=True)
    (tmp_path / "hotrow" / "compiled").chmod(0o777)
    assert "another user could change it" in hotrow_error("engine", bundle, "--runtime=torch")


@pytest.mark.gpu
def test_pooled_lookups_in_fp16(fixtures):
    bundle = fixtures / "bundle_v2"
    runtime, reference = open_compiled(bundle, 0, "fp16"), hotrow.load(bundle, "onnxruntime")
    for keys in ([3, 1, 4, 1, 5], [2, 7, 1, 8, 2], [1, 4, 1, 4, 2], [0, 1, 2]):
        inputs = {"keys": keys, "offsets": [0, 2], "item": [1, 2]}
        assert_close(runtime.predict(inputs), reference.predict(inputs), 2e-2)
