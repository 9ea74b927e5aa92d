"""tf2onnx handlers for the TensorFlow operators that it lacks or converts wrongly.

A handler takes tf2onnx's graph and a node, and rewrites that node in place.
"""

import functools
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from hotrow.graph_surgery.importers.tensorflow_vocabularies import Vocabularies
from hotrow.graph_surgery.ir.nodes import ML_DOMAIN


def _add(graph: Any, op: str, *inputs: str, **attributes: Any) -> Any:
    return graph.make_node(op, list(inputs), attr=attributes).output[0]


def _constant(graph: Any, node: Any, label: str, value: Any, dtype: Any = None) -> Any:
    """Add a constant, which by default has the type of the node's first input."""
    dtype = dtype or helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))
    return graph.make_const(f"{node.name}/{label}", np.array(value, dtype)).output[0]


def _rewrite(graph: Any, node: Any, op: str, *inputs: str, **attributes: Any) -> None:
    graph.replace_inputs(node, list(inputs))
    node.type = op
    node.attr.clear()
    for name, value in attributes.items():
        node.set_attr(name, value)


def _is_float(graph: Any, node: Any) -> bool:
    return bool(helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0])).kind == "f")


def _floor_mod(graph: Any, node: Any, *_: Any) -> None:
    """The result has the divisor's sign. tf2onnx gives integers the dividend's sign instead."""
    dividend, divisor = node.input
    if not _is_float(graph, node):
        _rewrite(graph, node, "Mod", dividend, divisor, fmod=0)
        return
    # For floats ONNX has only C's fmod, whose result has the dividend's sign.
    remainder = _add(graph, "Mod", dividend, divisor, fmod=1)
    signed = _add(graph, "Mul", remainder, _add(graph, "Sign", divisor))
    has_wrong_sign = _add(graph, "Less", signed, _constant(graph, node, "zero", 0))
    corrected = _add(graph, "Add", remainder, divisor)
    _rewrite(graph, node, "Where", has_wrong_sign, corrected, remainder)


def _floor_div(graph: Any, node: Any, *_: Any) -> None:
    """ONNX's integer Div rounds towards zero, so an inexact negative quotient is 1 too high."""
    dividend, divisor = node.input
    quotient = _add(graph, "Div", dividend, divisor)
    if _is_float(graph, node):
        _rewrite(graph, node, "Floor", quotient)
        return
    truncated_remainder = _add(graph, "Sub", dividend, _add(graph, "Mul", quotient, divisor))
    floor_remainder = _add(graph, "Mod", dividend, divisor, fmod=0)
    too_high = _add(graph, "Not", _add(graph, "Equal", truncated_remainder, floor_remainder))
    correction = _add(graph, "Cast", too_high, to=graph.get_dtype(dividend))
    _rewrite(graph, node, "Sub", quotient, correction)


def _erfc(graph: Any, node: Any, *_: Any) -> None:
    """Keras's GELU uses this."""
    _rewrite(graph, node, "Sub", _constant(graph, node, "one", 1), _add(graph, "Erf", *node.input))


def _bucketize(graph: Any, node: Any, *_: Any) -> None:
    """Keras's Discretization uses this. The bucket is the count of boundaries not above a value."""
    last_axis = _constant(graph, node, "axis", [-1], np.int64)
    is_double = graph.get_dtype(node.input[0]) == TensorProto.DOUBLE
    boundaries = _constant(
        graph, node, "boundaries", node.get_attr_value("boundaries"), "f8" if is_double else "f4"
    )
    values = _add(graph, "Cast", node.input[0], to=graph.get_dtype(boundaries))
    is_below = _add(graph, "Less", _add(graph, "Unsqueeze", values, last_axis), boundaries)
    passed = _add(graph, "Cast", _add(graph, "Not", is_below), to=TensorProto.INT32)
    _rewrite(graph, node, "ReduceSum", passed, last_axis, keepdims=0)


def _find_in_vocabulary(vocabularies: Vocabularies, graph: Any, node: Any, *_: Any) -> None:
    table = node.inputs[0]
    while table.type == "Identity":
        table = table.inputs[0]
    if table.name not in vocabularies:
        raise ValueError(f"{node.name}: a vocabulary inside a condition or a loop is not supported")
    ids, numbers = vocabularies[table.name]
    attributes = {
        "keys_int64s": ids.tolist(),
        "values_int64s": numbers.tolist(),
        "default_int64": node.inputs[2].get_tensor_value(),
    }
    # ONNX's operator takes and gives no other integers than int64.
    wanted = node.input[1]
    if graph.get_dtype(wanted) != TensorProto.INT64:
        wanted = _add(graph, "Cast", wanted, to=TensorProto.INT64)
    found = graph.make_node(
        "LabelEncoder",
        [wanted],
        attr=attributes,
        domain=ML_DOMAIN,
        shapes=[graph.get_shape(node.input[1])],
        dtypes=[TensorProto.INT64],
    )
    _rewrite(graph, node, "Cast", found.output[0], to=graph.get_dtype(node.output[0]))
    graph.set_shape(node.output[0], graph.get_shape(found.output[0]))


def handlers_for(vocabularies: Vocabularies) -> dict[str, Any]:
    """Return tf2onnx's `custom_op_handlers`."""
    handlers = {
        "Bucketize": _bucketize,
        "Erfc": _erfc,
        "FloorDiv": _floor_div,
        "FloorMod": _floor_mod,
        "LookupTableFindV2": functools.partial(_find_in_vocabulary, vocabularies),
    }
    return {op: (handler, []) for op, handler in handlers.items()}
