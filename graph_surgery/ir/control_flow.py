"""ONNX's If, Loop and Scan, for runtimes that run their bodies themselves."""

import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from hotrow.graph_surgery.ir.nodes import FLOAT32

CONTROL_FLOW = ("If", "Loop", "Scan")
RunBody = Callable[[str, Sequence[Any]], list[Any]]
"""Takes the attribute that holds a body, and the body's inputs. Gives its outputs."""


def _stacked(node: gs.Node, arrays: ModuleType, steps: list[list[Any]], count: int) -> list[Any]:
    """The body's last `count` outputs. With no steps a free axis has size 0, as in ONNX Runtime."""
    if steps:
        return [arrays.stack(each) for each in zip(*steps, strict=True)]
    outputs = node.attrs["body"].outputs
    return [
        arrays.asarray(
            np.zeros(
                [0, *(n if isinstance(n, int) else 0 for n in t.shape or ())], t.dtype or FLOAT32
            )
        )
        for t in outputs[len(outputs) - count :]
    ]


def _loop(node: gs.Node, inputs: Sequence[Any], run: RunBody, arrays: ModuleType) -> list[Any]:
    trips, condition, *carried = inputs
    steps = []
    going = True if condition is None else bool(condition)
    for trip in itertools.count() if trips is None else range(int(trips.item())):
        if not going:
            break
        verdict, *results = run("body", [arrays.asarray(trip), arrays.asarray(True), *carried])
        going = condition is None or bool(verdict)
        steps.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *_stacked(node, arrays, steps, len(node.outputs) - len(carried))]


def _scan(node: gs.Node, inputs: Sequence[Any], run: RunBody, arrays: ModuleType) -> list[Any]:
    def setting(name: str, position: int) -> int:
        return int(node.attrs[name][position]) if name in node.attrs else 0

    def directed(array: Any, name: str, position: int) -> Any:
        return arrays.flip(array, (0,)) if setting(name, position) else array

    states = len(inputs) - node.attrs["num_scan_inputs"]
    scanned = [
        directed(arrays.moveaxis(x, setting("scan_input_axes", i), 0), "scan_input_directions", i)
        for i, x in enumerate(inputs[states:])
    ]
    carried, steps = list(inputs[:states]), []
    for step in range(len(scanned[0])):
        results = run("body", [*carried, *(x[step, ...] for x in scanned)])
        carried = results[:states]
        steps.append(results[states:])
    return carried + [
        arrays.moveaxis(directed(y, "scan_output_directions", i), 0, setting("scan_output_axes", i))
        for i, y in enumerate(_stacked(node, arrays, steps, len(node.outputs) - states))
    ]


def run_control_flow(
    node: gs.Node, inputs: Sequence[Any], run: RunBody, arrays: ModuleType
) -> list[Any]:
    """`arrays` is NumPy or PyTorch. An omitted input is None."""
    if node.op == "If":
        return run("then_branch" if inputs[0] else "else_branch", [])
    return (_loop if node.op == "Loop" else _scan)(node, inputs, run, arrays)


def bodies_of(node: gs.Node) -> dict[str, gs.Graph]:
    return {name: value for name, value in node.attrs.items() if isinstance(value, gs.Graph)}
