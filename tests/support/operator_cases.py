"""A small graph for each operator of the torch runtime."""

import re

import numpy as np
import onnx

from support.graphs import save_model, weights

CONSTANTS = {
    "t": weights(20, 6),
    "w": weights(6, 5),
    "w2": weights(6, 4),
    "tall": weights(18, 3),
    "column": weights(18, 1),
    "depthwise": weights(3, 1, 2),
    "b": weights(5),
    "square": weights(18, 18),
    "three": np.abs(weights(3)),
    "low": np.float32(-0.5),
    "high": np.float32(0.7),
    "seven": np.int64(7),
    "zero": [0],
    "one": [1],
    "last": [-1],
    "far": [-(2**63)],
    "back": [-2],
    "sizes": [2, 4],
    "rest": [0, -1],
    "step": np.float32(0.01),
    "zeros": np.int8([0, 3, -100]),
    "two": [2],
    "axis": np.int64(1),
    "twenty": np.int64(20),
    "levels": np.float32([-1, 3]),
    "repeats": [1, 2, 3],
    "six": weights(6),
    "kernel": weights(4, 3, 2),
    "pads": [0, 1, 2, 0, 0, 1],
    "picks": [[-1, 0], [2, 2]],
    "places": [[-1], [0]],
    "gru_w": weights(2, 12, 6),
    "gru_r": weights(2, 12, 4),
    "gru_b": weights(2, 24),
    "lstm_w": weights(1, 16, 6),
    "lstm_r": weights(1, 16, 4),
    "lstm_b": weights(1, 32),
    "peepholes": weights(1, 12),
    "rnn_w": weights(1, 4, 6),
    "rnn_r": weights(1, 4, 4),
    "four": np.int64(4),
    "codes": np.int8(weights(6, 5) * 30),
    "bytes": np.uint8(100),
}
BY_TIME = "s = Transpose<perm = [1, 0, 2]>(x) "
# The lengths n are from 0 to 3, and `h` is turned back to have its rows first.
LENGTHS = "m = Gather<axis = 1>(k, axis) r = Mod(m, four) n = Cast<to = 6>(r) "
BY_ROW = " y = Transpose<perm = [1, 0, 2]>(h)"
# Each has x [N, 3, 6] and k [N, 3] to work on.
CASES = [
    *(
        (f"y = {op}(x)", 3)
        for op in [
            *("Abs", "Erf", "Exp", "Neg", "Relu", "Sigmoid", "Tanh", "Identity", "Dropout"),
            *("Ceil", "Floor", "Round", "Sign", "Sin", "Cos", "Elu", "Selu", "Softplus"),
            *("HardSigmoid", "LogSoftmax", "LpNormalization", "Trilu"),
            *("GlobalAveragePool", "GlobalMaxPool"),
        ]
    ),
    *((f"a = Exp(x) y = {op}(a)", 3) for op in ["Log", "Sqrt", "Reciprocal"]),
    *(
        (f"a = Exp(x) y = {op}(a, x)", 3)
        for op in ["Add", "Sub", "Mul", "Pow", "Min", "Max", "Sum", "Mean"]
    ),
    *(
        (f"c = {op}(k, seven) y = Cast<to = 1>(c)", 2)
        for op in ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    ),
    (
        "a = Less(x, high) c = Not(a) d = Less(x, low) "
        "e = Or(c, d) f = And(e, a) y = Where(f, x, low)",
        3,
    ),
    ("n = Neg(k) q = Div(n, seven) f = Cast<to = 1>(q) y = Div(f, high)", 2),
    ("y = LeakyRelu<alpha = 0.2>(x)", 3),
    ("y = Clip(x, low, high)", 3),
    ("y = Clip(x, , high)", 3),
    ("y = Softmax<axis = 1>(x)", 3),
    ("y = BatchNormalization(x, three, three, three, three)", 3),
    ("y = ReduceSum<keepdims = 0>(x, one)", 2),
    ("y = ReduceMean<axes = [1, 2]>(x)", 3),
    ("y = ReduceMax<axes = [-1], keepdims = 0>(x)", 2),
    ("y = Reshape(x, rest)", 2),
    ("y = Transpose<perm = [0, 2, 1]>(x)", 3),
    ("u = Unsqueeze(x, last) y = Squeeze(u, last)", 3),
    ("p, q = Split<axis = 2>(x, sizes) y = Concat<axis = 2>(q, p)", 3),
    ("p, q, r = Split<axis = 1>(x) y = Sub(p, r)", 3),
    ("y = Slice(x, one, last, last)", 3),
    ("y = Slice(x, last, far, last, back)", 3),
    ("y = Gather<axis = 1>(x, picks)", 4),
    ("s = Shape(x) c = ConstantOfShape<value = float[1] {2}>(s) y = Mul(x, c)", 3),
    ("s = Shape(x) m = ReduceSum(x, one) y = Expand(m, s)", 3),
    ("s = Shape(x) n = Gather(s, zero) c = Concat<axis = 0>(n, last) y = Reshape(x, c)", 2),
    ("m = MatMul(x, w) a = Add(b, m) y = Relu(a)", 3),
    ("m = MatMul(x, w) r = Relu(m) y = Add(m, r)", 3),
    ("u = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, u)", 3),
    ("f = Flatten(x) y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, square, low)", 2),
    ("f = Flatten(x) y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, square, f)", 2),
    *(
        (f"y = {op}<axes = [1, -1], keepdims = 0>(x)", 1)
        for op in ["ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMin", "ReduceSumSquare"]
    ),
    ("y = ReduceProd<axes = [1], keepdims = 0>(x)", 2),
    ("a = ArgMax<axis = 2>(x) y = GatherElements<axis = 2>(x, a)", 3),
    ("r = Relu(x) a = ArgMin<axis = 1, select_last_index = 1>(r) y = CastLike(a, x)", 3),
    ("r = Relu(x) v, i = TopK<largest = 0>(r, two) f = Cast<to = 1>(i) y = Add(v, f)", 3),
    ("a = ArgMax<axis = 1, keepdims = 1>(k) y = GatherND<batch_dims = 1>(x, a)", 2),
    ("a = Log(x) n = IsNaN(a) d = Less(x, high) c = Xor(n, d) y = Cast<to = 1>(c)", 3),
    ("n = Neg(k) m = Mod(n, seven) f = Cast<to = 1>(m) y = Mod<fmod = 1>(f, high)", 2),
    ("y = CumSum<exclusive = 1, reverse = 1>(x, axis)", 3),
    ("y = OneHot<axis = 1>(k, twenty, levels)", 3),
    ("q = QuantizeLinear(x, step) y = DequantizeLinear(q, step)", 3),
    ("q = QuantizeLinear(x, three, zeros) y = DequantizeLinear(q, three, zeros)", 3),
    ("u = Transpose(w) m = MatMul(x, w) y = MatMul(m, u)", 3),
    ("y = Tile(x, repeats)", 3),
    ("y = PRelu(x, six)", 3),
    ('y = Gelu<approximate = "tanh">(x)', 3),
    ("y = LayerNormalization(x, six, six)", 3),
    ('y = Einsum<equation = "bld,bmd->blm">(x, x)', 3),
    ("y = Conv<pads = [2, 0], strides = [2]>(x, kernel)", 3),
    ('y = Conv<auto_pad = "SAME_LOWER">(x, kernel)', 3),
    ("y = MaxPool<kernel_shape = [3], pads = [1, 0], strides = [2]>(x)", 3),
    ("y = Pad(x, pads, high)", 3),
    *((f'y = Pad<mode = "{mode}">(x, pads)', 3) for mode in ["edge", "reflect"]),
    ("y = Gather<axis = 2>(x, axis)", 2),
    (
        "d = Sub(k, seven) a = Abs(d) c = Add(a, one) n = Neg(c) q = Div(d, n) y = Cast<to = 1>(q)",
        2,
    ),
    ("a = MatMul(x, w) c = MatMul(x, w2) r = Relu(c) y = Concat<axis = 2>(a, r, c)", 3),
    (
        "f = Flatten(x) g = Gemm(f, tall) n = BatchNormalization(g, three, three, three, three) "
        "y = Relu(n)",
        2,
    ),
    ("f = Flatten(x) y = MatMul(f, column)", 2),
    ("y = Conv<group = 3, dilations = [2]>(x, depthwise, three)", 3),
    *(
        (f"y = {op}(x)", 3)
        for op in ["Asinh", "Atan", "Celu", "Cosh", "HardSwish", "Sinh", "Softsign"]
    ),
    ("s = Sigmoid(x) a = Acos(s) e = Asin(s) c = Atanh(s) d = Tan(s) y = Sum(a, e, c, d)", 3),
    ("e = Exp(x) c = Sum(e, high, high) a = Acosh(c) y = ReduceLogSum<axes = [1]>(a)", 3),
    ("r = Relu(x) l = Log(r) i = IsInf<detect_positive = 0>(l) y = Cast<to = 1>(i)", 3),
    (
        f'{BY_TIME} {LENGTHS} a, l = GRU<hidden_size = 4, direction = "bidirectional">'
        f"(s, gru_w, gru_r, gru_b, n) u = ReduceSum<keepdims = 0>(a, zero) h = Add(u, l) {BY_ROW}",
        3,
    ),
    (
        f'{BY_TIME} a, h = GRU<hidden_size = 4, direction = "bidirectional", clip = 1.5, '
        f"linear_before_reset = 1>(s, gru_w, gru_r, gru_b) {BY_ROW}",
        3,
    ),
    (
        f'{BY_TIME} {LENGTHS} a, l, c = LSTM<hidden_size = 4, direction = "reverse">'
        f"(s, lstm_w, lstm_r, lstm_b, n, , , peepholes) h = Add(l, c) {BY_ROW}",
        3,
    ),
    (
        f'{BY_TIME} a, h = RNN<hidden_size = 4, activations = ["LeakyRelu"], '
        f"activation_alpha = [0.3]>(s, rnn_w, rnn_r) {BY_ROW}",
        3,
    ),
    *(
        (
            "f = Flatten(x) i = Sub(k, seven) u = Cast<to = 1>(k) "
            f'y = ScatterElements<axis = 1, reduction = "{reduction}">(f, i, u)',
            2,
        )
        for reduction in ("add", "mul")
    ),
]
# These compile, but the axis analysis has no rule for them, so their models are not batched.
UNPROVED_CASES = [
    (
        "q = QuantizeLinear(x, step, bytes) p = MatMulInteger(q, codes, bytes) y = Cast<to = 1>(p)",
        3,
    ),
    (f"{LENGTHS} y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, r)", 3),
    (f"{BY_TIME} u = Slice(s, zero, two) v = Neg(u) h = ScatterND(s, places, v) {BY_ROW}", 3),
    (
        "p = SplitToSequence<axis = 1, keepdims = 0>(x) a = SequenceAt(p, axis) "
        "q = SequenceErase(p) "
        "r = SequenceInsert(q, a, axis) y = ConcatFromSequence<axis = 1, new_axis = 1>(r)",
        3,
    ),
    (
        "e = SequenceEmpty() p = SequenceInsert(e, x) q = SequenceConstruct(x, x) "
        "n = SequenceLength(q) f = Cast<to = 1>(n) "
        "c = ConcatFromSequence<axis = 2>(p) y = Mul(c, f)",
        3,
    ),
]
# These depend on the batch's size or on its values, so their models are not batched.
UNBATCHED_CASES = [
    ("n = Size(k) r = Range(axis, n, axis) s = Cast<to = 1>(r) m = ReduceSum(s) y = Mul(x, m)", 3),
    ("n = ReduceMax<keepdims = 0>(k) r = Range(axis, n, axis) y = Cast<to = 1>(r)", 1),
    ("g = Greater(k, seven) i = NonZero(g) y = Cast<to = 1>(i)", 2),
    ("m = Gather<axis = 1>(k, axis) g = Greater(m, seven) y = Compress<axis = 0>(x, g)", 3),
    ("u, f, i, c = Unique<sorted = 0>(k) a = Concat<axis = 0>(u, f, i, c) y = Cast<to = 1>(a)", 1),
    ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", 3),
]
# These operators are not in opset 17, which the cases here share.
ONLY_IN_ONNXS_CASES = (
    *("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Expm1", "Log1p", "Mish"),
    *("RMSNormalization", "Scatter", "Swish", "TensorScatter"),
)


def save_case(folder, body, rank):
    shape = ", ".join(["N", *"ABC"[: rank - 1]])
    outputs = f"float[{shape}] y, float[N, 3, 6] x"
    text = f"(int64[N, 3] k) => ({outputs}) {{ x = Gather(t, k) {body} }}"
    used = set(re.findall(r"\w+", text))
    constants = {name: value for name, value in CONSTANTS.items() if name in used}
    return save_model(folder, text, 20 if "Gelu" in body else 17, **constants)


def save_all_cases(folder, cases=CASES):
    """One model whose output y_I is that of case I, so that one compilation covers them all."""
    model = onnx.load(save_case(folder, "y = Identity(x)", 3))
    del model.graph.node[1:], model.graph.output[:], model.graph.initializer[:]
    constants = {}
    for number, (body, rank) in enumerate(cases):
        case = onnx.load(save_case(folder, body, rank))
        if case.opset_import[0].version != model.opset_import[0].version:
            continue
        own = {name: f"{name}_{number}" for node in case.graph.node[1:] for name in node.output}
        for node in case.graph.node[1:]:
            node.input[:] = [own.get(name, name) for name in node.input]
            node.output[:] = [own[name] for name in node.output]
            model.graph.node.append(node)
        output = model.graph.output.add()
        output.CopyFrom(case.graph.output[0])
        output.name = own["y"]
        for size in output.type.tensor_type.shape.dim[1:]:
            size.Clear()
        constants |= {tensor.name: tensor for tensor in case.graph.initializer}
    model.graph.initializer.extend(constants.values())
    onnx.save(model, folder / "source.onnx")
    return folder / "source.onnx"
