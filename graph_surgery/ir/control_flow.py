"""Implements ONNX's If, Loop and Scan, for runtimes that execute the subgraphs themselves."""

import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.nodes import FLOAT32

CONTROL_FLOW = ("If", "Loop", "Scan")
RunBody = Callable[[str, Sequence[Any]], list[Any]]
"""Takes the name of a subgraph's attribute and the subgraph's inputs, and returns its outputs."""


def _stack_scan_outputs(
    node: gs.Node, arrays: ModuleType, steps: list[list[Any]], count: int
) -> list[Any]:
    """Stack the body's last `count` outputs over the iterations."""
    if steps:
        return [arrays.stack(each) for each in zip(*steps, strict=True)]
    # After no iterations, a free axis has size 0, as it does in ONNX Runtime.
    outputs, empty = node.attrs["body"].outputs, []
    for tensor in outputs[len(outputs) - count :]:
        shape = [size if isinstance(size, int) else 0 for size in tensor.shape or ()]
        empty.append(arrays.asarray(np.zeros([0, *shape], tensor.dtype or FLOAT32)))
    return empty


def _loop(node: gs.Node, inputs: Sequence[Any], run: RunBody, arrays: ModuleType) -> list[Any]:
    trips, condition, *carried = inputs
    steps = []
    keep_going = True if condition is None else bool(condition)
    iterations = itertools.count() if trips is None else range(int(trips.item()))
    for trip in iterations:
        if not keep_going:
            break
        body_condition, *results = run(
            "body", [arrays.asarray(trip), arrays.asarray(True), *carried]
        )
        keep_going = condition is None or bool(body_condition)
        steps.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *_stack_scan_outputs(node, arrays, steps, len(node.outputs) - len(carried))]


def _scan(node: gs.Node, inputs: Sequence[Any], run: RunBody, arrays: ModuleType) -> list[Any]:
    def setting(name: str, position: int) -> int:
        return int(node.attrs[name][position]) if name in node.attrs else 0

    def flip_if_reversed(array: Any, name: str, position: int) -> Any:
        return arrays.flip(array, (0,)) if setting(name, position) else array

    if len(inputs) != len(node.attrs["body"].inputs):
        raise HotrowError("this runtime has no Scan of opset 8; export with opset 9 or later")
    states = len(inputs) - node.attrs["num_scan_inputs"]
    scanned = [
        flip_if_reversed(
            arrays.moveaxis(x, setting("scan_input_axes", i), 0), "scan_input_directions", i
        )
        for i, x in enumerate(inputs[states:])
    ]
    carried, steps = list(inputs[:states]), []
    for step in range(len(scanned[0])):
        results = run("body", [*carried, *(x[step, ...] for x in scanned)])
        carried = results[:states]
        steps.append(results[states:])
    outputs = []
    for i, stacked in enumerate(
        _stack_scan_outputs(node, arrays, steps, len(node.outputs) - states)
    ):
        ordered = flip_if_reversed(stacked, "scan_output_directions", i)
        outputs.append(arrays.moveaxis(ordered, 0, setting("scan_output_axes", i)))
    return carried + outputs


def run_control_flow(
    node: gs.Node, inputs: Sequence[Any], run: RunBody, arrays: ModuleType
) -> list[Any]:
    """`arrays` is the numpy or the torch module. An omitted input is None."""
    if node.op == "If":
        return run("then_branch" if inputs[0] else "else_branch", [])
    if node.op == "Loop":
        return _loop(node, inputs, run, arrays)
    return _scan(node, inputs, run, arrays)


def bodies_of(node: gs.Node) -> dict[str, gs.Graph]:
    return {name: value for name, value in node.attrs.items() if isinstance(value, gs.Graph)}
