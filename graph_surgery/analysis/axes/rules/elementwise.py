"""Operators that compute each element from the elements at the same position."""

from hotrow.graph_surgery.analysis.axes.facts import Facts, UnprovedError
from hotrow.graph_surgery.analysis.axes.rules.call import (
    Call,
    Rule,
    broadcast,
    check_off_row_axis,
    check_shared,
    positive_axis,
)

UNARY = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Binarizer", "BitwiseNot", "Cast"),
    *("Ceil", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
    *("HardSwish", "Identity", "IsInf", "IsNaN", "LabelEncoder", "LeakyRelu", "Log", "Mish"),
    *("Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin"),
    *("Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh", "ThresholdedRelu"),
)
BROADCASTING = (
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Clip", "Div", "Equal"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul"),
    *("Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor"),
)


def _like_first_input(call: Call) -> Facts:
    return Facts.of(call.input(0).dims, call.input(0).rows)


def _broadcasting(call: Call) -> Facts:
    return broadcast(call.given_inputs)


def _dropout(call: Call) -> Facts:
    if call.integers("training_mode", 2) not in (None, [0]):
        raise UnprovedError("is in training mode")
    return _like_first_input(call)


def _quantisation(call: Call) -> Facts:
    data, scale = call.input(0), call.input(1)
    check_shared(call.inputs[1:])
    if scale.rank > 1:
        check_off_row_axis(data, range(data.rank), "has scales that vary along")
    elif any(size.number != 1 for size in scale.dims):
        axis = positive_axis(call.attribute("axis", 1), data.rank)
        check_off_row_axis(data, [axis], "has scales that vary along")
    return _like_first_input(call)


RULES: dict[str, Rule] = {
    **dict.fromkeys(UNARY, _like_first_input),
    **dict.fromkeys(BROADCASTING, _broadcasting),
    "CastLike": _like_first_input,
    "DequantizeLinear": _quantisation,
    "Dropout": _dropout,
    "QuantizeLinear": _quantisation,
}
