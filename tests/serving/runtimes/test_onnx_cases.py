"""The torch runtime's operators against ONNX's own backend test cases."""

import functools
import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import model as model_cases
from onnx.backend.test.case import node as node_cases

from hotrow import HotrowError
from hotrow.graph_surgery.ir.control_flow import CONTROL_FLOW
from hotrow.graph_surgery.ir.protos import graphs_in
from hotrow.serving.runtimes.lowering.evaluator import Evaluator
from hotrow.serving.runtimes.lowering.graph import LoweredGraph
from hotrow.serving.runtimes.lowering.lookups import EagerKernels
from hotrow.serving.runtimes.lowering.operators import OPERATORS
from hotrow.serving.runtimes.lowering.sequences import TensorSequence
from hotrow.serving.runtimes.lowering.shaping import SELECT
from hotrow.serving.runtimes.lowering.static_values import SIZE_RULES
from hotrow.serving.runtimes.lowering.tensors import to_tensor

COVERED = {*OPERATORS, *SIZE_RULES, *CONTROL_FLOW} - {SELECT}
TYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]
# What the runtime refuses by name, and docs/operators.md lists.
REFUSED = {
    "Add": "no Scan of opset 8",
    "BatchNormalization": "only the first output",
    "Dropout": "no Dropout in training mode",
    "Identity": "no Scan of opset 8",
    "MaxPool": "only the first output",
    "Scan": "no Scan of opset 8",
}
# This takes seconds to compute its expected outputs, and has no operator of ours.
UNUSED_MODULES = ("lppool",)


def as_value(given):
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return [as_value(each) for each in given] if isinstance(given, list) else np.asarray(given)


def has_our_types(value):
    return all(map(has_our_types, value)) if isinstance(value, list) else value.dtype.name in TYPES


@functools.cache
def cases_by_operator():
    """Leave out ONNX's expansions of one operator into others, and the types that we lack."""
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name not in UNUSED_MODULES:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
        importlib.import_module(f"{model_cases.__name__}.sequence")
    found = {}
    for case in (*node_cases._NodeTestCases, *model_cases._SimpleModelTestCases):
        operators = {node.op_type for graph in graphs_in(case.model.graph) for node in graph.node}
        values = [as_value(each) for side in case.data_sets[0] for each in side]
        if operators <= COVERED | {"Constant"} and "_expanded" not in case.name:
            for operator in operators if all(map(has_our_types, values)) else ():
                found.setdefault(operator, []).append(case)
    return found


def run(case, path, device):
    onnx.save(case.model, path)
    lowered = LoweredGraph(path, "fp32", device is not None, None)
    place = torch.device("cpu" if device is None else f"cuda:{device}")

    def placed(value):
        if isinstance(value, list):
            return TensorSequence(tuple(map(placed, value)))
        return to_tensor(value).to(place)

    evaluator = Evaluator(lowered, EagerKernels([], device), place)
    inputs = [placed(as_value(each)) for each in case.data_sets[0][0]]
    outputs = evaluator.outputs(inputs, [each.to(place) for each in lowered.weights.values()])
    for message, is_raised in evaluator.faults.flags.items():
        if is_raised:
            raise HotrowError(message)
    return outputs


def assert_same(found, expected, case):
    if isinstance(expected, list):
        for pair in zip(found.tensors, expected, strict=True):
            assert_same(*pair, case)
        return
    assert (found.dtype, found.shape) == (to_tensor(expected).dtype, expected.shape), case.name
    if not found.is_floating_point():
        np.testing.assert_array_equal(found.cpu(), expected, case.name)
        return
    tolerance = max(case.rtol, 2 * torch.finfo(found.dtype).eps)
    np.testing.assert_allclose(
        found.double().cpu(), expected.astype(float), tolerance, 1e-6, err_msg=case.name
    )


@pytest.mark.parametrize("operator", sorted(COVERED))
def test_operator(tmp_path, operator, device):
    if not onnx.defs.has(operator):
        pytest.skip(f"ONNX {onnx.__version__} has no {operator} yet")
    passed = 0
    for case in cases_by_operator().get(operator, []):
        try:
            outputs = run(case, tmp_path / "m.onnx", device)
        except HotrowError as error:
            assert re.search(REFUSED[operator], str(error)), case.name
            continue
        except Exception as error:
            raise AssertionError(case.name) from error
        for found, expected in zip(outputs, case.data_sets[0][1], strict=True):
            assert_same(found, as_value(expected), case)
        passed += 1
    assert passed


def test_the_manual_lists_every_operator():
    page = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    table = page.partition("## Operators")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", table)) == COVERED
