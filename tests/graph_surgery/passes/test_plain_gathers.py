"""Tables that a graph reads in other ways than a Gather from floats, and what stays in it."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import hotrow
from hotrow.bundle.table_files import write_table
from support.graphs import (
    assert_close,
    assert_scores_as,
    operators,
    run_original,
    save_model,
    to_bundle,
    weights,
)

IDS = {"k": np.array([[0, 5], [-1, 2], [39, -6]])}


def largest_constant(bundle):
    stored = onnx.load(bundle / "model.onnx").graph.initializer
    return max((np.prod(tensor.dims) for tensor in stored), default=0)


@pytest.mark.parametrize(
    ("body", "shape", "moved"),
    [
        ("i = Unsqueeze(k, last)\ny = GatherND(t, i)", (40, 4), (40, 4)),
        ("y = GatherND(t, k)", (40, 6, 4), (240, 4)),
        ("n = LpNormalization(t)\ny = Gather(n, k)", (40, 4), (40, 4)),
        ("n = Concat<axis = 0>(row, t)\ny = Gather(n, k)", (40, 4), (41, 4)),
        ("n = Transpose(t)\ny = Gather(n, k)", (4, 40), (40, 4)),
        ("n = Tanh(t)\ni = Unsqueeze(k, last)\ny = GatherND(n, i)", (70_000, 4), (70_000, 4)),
    ],
)
def test_other_reads_become_lookups(tmp_path, body, shape, moved):
    text = f"(int64[b, 2] k) => (float y) {{ {body} }}".replace("float y", "y")
    source = save_model(tmp_path, text, t=weights(*shape), last=[-1], row=weights(1, 4))
    bundle, conversion = to_bundle(source, min_rows=40)
    assert [(table.rows, table.width) for table in conversion.moved] == [moved]
    assert conversion.is_batched
    assert largest_constant(bundle) <= 4
    assert_scores_as(source, bundle, IDS)


def test_a_computed_table_says_so_and_takes_no_folder(tmp_path):
    text = "(int64[b, 2] k) => (float[b, 2, 4] y) { n = Tanh(t)\ny = Gather(n, k) }"
    source = save_model(tmp_path, text, t=weights(40, 4))
    assert "computed from t by Tanh" in to_bundle(source)[1].notes["t_computed"][0]
    write_table(tmp_path / "rows", np.arange(3), weights(3, 4))
    with pytest.raises(hotrow.HotrowError, match="cannot be attached: the graph computes its"):
        to_bundle(source, tables={"t": tmp_path / "rows"})


def test_a_random_matrix_is_not_a_table(tmp_path):
    text = "(int64[b, 2] k) => (float[b, 2, 4] y) { n = RandomNormalLike(t)\ny = Gather(n, k) }"
    with pytest.raises(hotrow.HotrowError, match="found no table"):
        to_bundle(save_model(tmp_path, text, t=weights(40, 4)))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._requests = iter([IDS])

    def get_next(self):
        return next(self._requests, None)


def quantise_statically(layout):
    def quantise(source, target):
        quantization.quantize_static(source, target, Calibration(), quant_format=layout)

    return quantise


def quantise_to_4_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(str(source), block_size=16, op_types_to_quantize=("Gather",))
    quantiser.process()
    onnx.save(quantiser.model.model, target)


@pytest.mark.parametrize(
    "quantise",
    [
        quantization.quantize_dynamic,
        quantise_statically(quantization.QuantFormat.QDQ),
        quantise_statically(quantization.QuantFormat.QOperator),
        quantise_to_4_bits,
    ],
    ids=["dynamic", "qdq", "operators", "4 bits"],
)
def test_tables_that_onnx_runtime_has_quantised(tmp_path, quantise):
    text = "(int64[b, 2] k) => (float[b, 2, 3] y) { r = Gather(t, k)\ny = MatMul(r, w) }"
    source = tmp_path / "quantised.onnx"
    quantise(save_model(tmp_path, text, t=weights(40, 32), w=weights(32, 3)), source)
    bundle, conversion = to_bundle(source, min_rows=40)
    assert [(table.rows, table.width) for table in conversion.moved] == [(40, 32)]
    assert largest_constant(bundle) <= 32 * 3
    assert_close(hotrow.load(bundle, "onnxruntime").predict(IDS), run_original(source, IDS))


def test_each_large_constant_that_stays_has_a_reason(tmp_path):
    text = """(int64[b, 2] k) => (float[b, 2, 20000] y, int64[b, 2] z, float[3, b, 2] c) {
        r = Gather(t, k)
        y = MatMul(r, w)
        z = Gather(classes, k)
        c = Gather<axis = 1>(columns, k)
    }"""
    constants = {"w": weights(4, 20_000), "classes": np.arange(2000), "columns": weights(3, 2000)}
    _, conversion = to_bundle(save_model(tmp_path, text, t=weights(40, 4), **constants))
    assert conversion.left == {
        "w": "4 x 20,000; it is a weight of MatMul, and no Gather picks rows from it",
        "classes": "2,000; it holds int64, and tables hold float32, float16 or bfloat16",
        "columns": "3 x 2,000; Gather picks along its axis 1, and a table's rows are its axis 0",
    }


@pytest.mark.parametrize("size", [1, 31, 32, 1023, 1024, 3000])
def test_a_vocabulary_that_stays_is_searched_in_every_runtime(tmp_path, size):
    random = np.random.default_rng(size)
    limits = [-(2**63), 2**63 - 1]
    ids = np.unique([*limits[: size % 3], *random.integers(*limits, size)[size % 3 :]])
    ids, numbers = random.permutation(ids), random.permutation(len(ids))
    text = f"""(int64[b, 2] k) => (int64[b, 2] n, float[b, 2, 4] y) {{
        n = ai.onnx.ml.LabelEncoder<
            keys_int64s = {ids.tolist()}, values_int64s = {numbers.tolist()}, default_int64 = -7
        >(k)
        i = Mod(n, rows)
        y = Gather(t, i)
    }}"""
    source = save_model(tmp_path, text, t=weights(40, 4), rows=40)
    bundle, conversion = to_bundle(source)
    assert conversion.is_batched
    assert "LabelEncoder" not in operators(bundle)
    near = np.concatenate([ids, ids - 1, ids + 1, [0, *limits]])
    assert_scores_as(source, bundle, {"k": np.stack([near, near[::-1]], 1)})
