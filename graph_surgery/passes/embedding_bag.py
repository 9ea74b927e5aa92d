"""PyTorch's EmbeddingBag, which both its exporters write as a Loop, becomes the pooled lookup.

The loops differ by exporter, version and option. So their structure only says which tensors would
be the keys, the bags' bounds and the weights. The loop is then run on made-up values of those, and
is replaced only by a pooling that gives the same answer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.interpreter import Interpreter, look_up, stand_in
from hotrow.graph_surgery.ir.lookup_nodes import Combiner, Lookup, add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
    INT64,
    LOOKUP,
    add_cast,
    add_node,
    all_nodes,
    constant_value,
    producer,
    reads,
    scalar_value,
    skip,
    upstream,
)

_TRIAL_BAGS, _TRIAL_KEYS = 6, 29


@dataclass(frozen=True)
class _Loop:
    node: gs.Node
    lookup: Lookup
    """With the keys, bounds and weights of all the bags, and the loop's result as its rows."""


def feeds_a_bag_loop(graph: gs.Graph, gather: gs.Node) -> bool:
    for _, loop in all_nodes(graph, "Loop"):
        if _result_of(loop) is not None:
            near = [node for _, node in all_nodes(loop.attrs["body"])]
            near += [node for t in reads(loop) if (node := _weighted(t, "Gather")[0])]
            if any(node is gather for node in near):
                return True
    return False


def _result_of(loop: gs.Node) -> gs.Variable | None:
    """The rows that the loop collects, as a scan output or through a sequence."""
    users = [user for output in loop.outputs for user in output.outputs]
    if len(users) == 1 and users[0].op == "ConcatFromSequence":
        return users[0].outputs[0]
    return loop.outputs[0] if len(loop.outputs) == 1 and len(loop.inputs) == 2 else None


def _weighted(tensor: gs.Tensor, op: str) -> tuple[gs.Node | None, gs.Tensor | None]:
    """The `op` node and the weights in `op(...) * Unsqueeze(weights)`, or in `op(...)` alone."""
    tensor = skip(tensor, "Identity")
    if (scaling := producer(tensor, "Mul")) and (lift := producer(scaling.inputs[1], "Unsqueeze")):
        return producer(scaling.inputs[0], op), lift.inputs[0]
    return producer(tensor, op), None


def _read_loop(node: gs.Node) -> _Loop | None:
    body = node.attrs["body"]
    own = {tensor.name for inner in body.nodes for tensor in inner.outputs}
    matches = [_weighted(t, LOOKUP) for t in reads(node)]
    matches += [_weighted(n.inputs[0], LOOKUP) for n in body.nodes if n.op.startswith("Reduce")]
    matches = [(found, weights) for found, weights in matches if found]
    if len(matches) != 1 or (result := _result_of(node)) is None:
        return None
    found, weights = matches[0]
    (lookup,) = lookups_of(found)
    keys = lookup.keys
    if keys.name in own:  # The loop slices the keys and weights, and looks up one bag at a time.
        keys = skip(keys, "Cast")
        slices = [producer(tensor, "Slice") for tensor in (keys, weights) if tensor is not None]
        if not all(slices):
            return None
        keys, weights, *_ = [*(each.inputs[0] for each in slices if each), None]
    if weights is not None and scalar_value(skip(weights, "Expand")) == 1:
        weights = None
    cutting = [n.inputs[0] for n in body.nodes if n.op in ("Gather", "Slice")]
    bounds = [t for t in cutting if t.name not in own and t is not keys and t is not weights]
    if not bounds or lookup.combiner != "none":
        return None
    return _Loop(node, replace(lookup, keys=keys, rows=result, offsets=bounds[0], weights=weights))


def _length(tensor: gs.Tensor, otherwise: int) -> int:
    is_fixed = tensor.shape is not None and len(tensor.shape) and isinstance(tensor.shape[0], int)
    return int(tensor.shape[0]) if is_fixed else otherwise


def _trial_inputs(loop: _Loop, paddings: list[int]) -> list[tuple[gs.Tensor, NDArray[Any]]]:
    random, lookup = np.random.default_rng(0), loop.lookup
    assert lookup.offsets is not None
    count = _length(lookup.keys, _TRIAL_KEYS)
    keys = random.choice([*range(1, 9), *paddings], count)
    bounds = constant_value(lookup.offsets)
    if bounds is None:
        # Bags of unequal sizes. None is empty, since the loops disagree with PyTorch on those.
        bags = _length(lookup.offsets, _TRIAL_BAGS + 1) - 1
        cuts = random.choice(np.arange(1, max(count, 2)), bags - 1, replace=bags > count)
        bounds = np.concatenate([[0], np.sort(cuts), [count]])
    given = [(lookup.keys, keys), (lookup.offsets, bounds)]
    if lookup.weights is not None:
        given.append((lookup.weights, random.random(count) + 0.5))

    # The loop also reads how many bags and keys there are, by way of tensors that are cut off.
    flat = producer(lookup.keys, "Reshape")
    if flat and len(flat.inputs[0].shape or []) == 1:
        given.append((flat.inputs[0], keys))
    if (joint := producer(lookup.offsets, "Concat")) and len(joint.inputs) == 2:
        given.append((joint.inputs[0], bounds[:-1]))
    elif alias := producer(lookup.offsets, "Identity"):
        given.append((alias.inputs[0], bounds))
    return [(tensor, np.asarray(values, tensor.dtype)) for tensor, values in given]


def _poolings(paddings: list[int]) -> Iterator[tuple[Combiner, int | None]]:
    for padding in (None, *paddings):
        yield from (("sum", padding), ("mean", padding))


def _identify(loop: _Loop, interpreter: Interpreter) -> tuple[Combiner, int | None] | None:
    """The combiner and padding key that give what the loop gives."""
    lookup = loop.lookup
    compared = [t for _, n in all_nodes(loop.node.attrs["body"], "Equal") for t in n.inputs]
    constants = {scalar_value(skip(tensor, "Cast", "CastLike")) for tensor in compared}
    paddings = sorted(value for value in constants if isinstance(value, int) and value >= 0)
    given = _trial_inputs(loop, paddings)
    values: Arrays = {tensor.name: array for tensor, array in given}
    needed = [t for node in upstream([lookup.rows], values) for t in reads(node)]
    if any(t.name not in values and isinstance(t, gs.Variable) and not t.inputs for t in needed):
        return None
    try:
        expected = interpreter.function([t for t, _ in given], [lookup.rows])(values)
    except HotrowError:
        return None
    keys, wanted = values[lookup.keys.name], expected[lookup.rows.name]
    weights = values[lookup.weights.name] if lookup.weights is not None else 1
    for combiner, padding in _poolings(paddings):
        trial = replace(lookup, combiner=combiner, weights=gs.Variable("trial weights"))
        found = look_up(trial, values | {"trial weights": weights * (keys != padding)}, stand_in)
        if found.shape == wanted.shape and np.allclose(found, wanted, rtol=1e-4, atol=1e-5):
            return combiner, padding
    return None


def _add_pooled(graph: gs.Graph, lookup: Lookup, combiner: Combiner, padding: int | None) -> None:
    name, weights = lookup.rows.name, lookup.weights
    if padding is not None:
        keys = add_cast(graph, lookup.keys, INT64, f"{name}/wide")
        is_padding = add_node(graph, "Equal", [keys, np.array(padding)], f"{name}/padding")
        is_member = add_node(graph, "Not", [is_padding], f"{name}/member")
        mask = add_cast(graph, is_member, FLOAT32, f"{name}/mask")
        masked = gs.Variable(f"{name}/weights", FLOAT32)
        weights = mask if weights is None else add_node(graph, "Mul", [weights, mask], masked)
    offsets = add_cast(graph, lookup.offsets, INT64, f"{name}/offsets")
    lookup.rows.dtype, lookup.rows.shape = FLOAT32, [_length_or_name(lookup.rows), lookup.width]
    add_lookups(graph, [replace(lookup, combiner=combiner, offsets=offsets, weights=weights)])


def _length_or_name(tensor: gs.Tensor) -> int | str | None:
    return tensor.shape[0] if tensor.shape else None


def pool_bag_loops(graph: gs.Graph, interpreter: Interpreter) -> int:
    """Returns how many loops were replaced. Their lookups must be HPS_TRT nodes already."""
    replaced = 0
    for scope, node in all_nodes(graph, "Loop"):
        if (loop := _read_loop(node)) and (pooling := _identify(loop, interpreter)):
            _add_pooled(scope, loop.lookup, *pooling)
            replaced += 1
    graph.cleanup().toposort()
    return replaced
