"""Extracts the conditions on sizes that tracing and compiling have assumed.

serving/backend/executor/guards.cpp checks them for each batch. An expression is an integer, or a
list of an operator's name and its arguments.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from hotrow.serving.runtimes.compiling.custom_operators import UntraceableError

Expression = int | list[Any]

_NAMES = {
    sympy.Add: "+",
    sympy.Mul: "*",
    functions.FloorDiv: "//",
    functions.CleanDiv: "//",
    functions.Mod: "%",
    functions.PythonMod: "%",
    sympy.Mod: "%",
    functions.Min: "min",
    sympy.Min: "min",
    functions.Max: "max",
    sympy.Max: "max",
    sympy.Eq: "==",
    sympy.StrictLessThan: "<",
    # Conditions are 0 or 1.
    sympy.And: "min",
    sympy.Or: "max",
    sympy.Not: "not",
}


def _translate(expression: Any, sizes: Mapping[Any, Expression]) -> Expression:
    if expression in sizes:
        return sizes[expression]
    if isinstance(expression, sympy.Integer):
        return int(expression)
    if isinstance(expression, sympy.logic.boolalg.BooleanAtom):
        return int(bool(expression))
    arguments = [_translate(argument, sizes) for argument in expression.args]
    kind = type(expression)
    if kind in _NAMES:
        return [_NAMES[kind], *arguments]
    if kind is sympy.Pow and isinstance(arguments[1], int) and arguments[1] > 0:
        return ["*", *[arguments[0]] * arguments[1]]
    if kind is sympy.Ne:
        return ["not", ["==", *arguments]]
    if kind is sympy.StrictGreaterThan:
        return ["<", *reversed(arguments)]
    if kind is sympy.GreaterThan:
        return ["not", ["<", *arguments]]
    if kind is sympy.LessThan:
        return ["not", ["<", *reversed(arguments)]]
    raise UntraceableError(f"it holds only for sizes with {expression}, which cannot be checked")


def guards_of(traced_inputs: Sequence[Any]) -> list[Expression]:
    """`traced_inputs` are the fake tensors that stood for the request's inputs."""
    symbolic = {
        ("size", position, axis): size.node
        for position, tensor in enumerate(traced_inputs)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    if not symbolic:
        return []
    environment = next(iter(symbolic.values())).shape_env
    # Each size began as a symbol of its own, which PyTorch may since have equated with others.
    sizes: dict[Any, Expression] = {}
    for place, node in symbolic.items():
        if isinstance(node._expr, sympy.Symbol):
            sizes.setdefault(node._expr, list(place))
    guards: list[Expression] = []
    for place, node in symbolic.items():
        # Kernels are not launched correctly for an empty tensor.
        guards.append(["<", 0, list(place)])
        if (value := _translate(node.expr, sizes)) != list(place):
            guards.append(["==", list(place), value])
    conditions = [guard.expr for guard in environment.guards]
    for assertions in environment.deferred_runtime_asserts.values():
        conditions += [assertion.expr for assertion in assertions]
    for symbol in sizes:
        bounds = environment.var_to_range[symbol]
        if isinstance(bounds.lower, sympy.Integer) and bounds.lower > 1:
            conditions.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if isinstance(bounds.upper, sympy.Integer):
            conditions.append(sympy.Le(symbol, bounds.upper, evaluate=False))
    for condition in dict.fromkeys(conditions):
        guards.append(_translate(condition.xreplace(environment.replacements), sizes))
    return guards
