"""Replaces PyTorch's EmbeddingBag, which both its exporters write as a Loop, with a pooled lookup.

The loops differ by exporter, version and option, so their structure is used only to guess which
tensors are the keys, the offsets and the weights. The loop is then run on made-up values of those,
and is replaced only by a pooled lookup that gives the same result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.ir.interpreter import Interpreter, fake_rows, look_up, pool_rows
from hotrow.graph_surgery.ir.lookup_nodes import Combiner, Lookup, add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import (
    FLOAT32,
    INT64,
    LOOKUP,
    add_cast,
    add_node,
    all_nodes,
    constant_value,
    onnx_type,
    producer,
    reads,
    scalar_value,
    skip,
    upstream,
)
from hotrow.plugin.lookup.bags import Bags

_TRIAL_BAGS, _TRIAL_KEYS = 6, 29


@dataclass(frozen=True)
class _Loop:
    node: gs.Node
    lookup: Lookup
    """It has the keys, offsets and weights of all the bags, and the loop's result as its rows."""


def feeds_a_bag_loop(graph: gs.Graph, gather: gs.Node) -> bool:
    """Tell whether the Gather is inside what looks like an EmbeddingBag, or just before one."""
    for _, loop in all_nodes(graph, "Loop"):
        if _result_of(loop) is None:
            continue
        inside = [node for _, node in all_nodes(loop.attrs["body"])]
        before = [_weighted(tensor, "Gather")[0] for tensor in reads(loop)]
        if any(node is gather for node in (*inside, *before)):
            return True
    return False


def _result_of(loop: gs.Node) -> gs.Variable | None:
    """Return the rows that the loop collects, either as a scan output or through a sequence."""
    users = [user for output in loop.outputs for user in output.outputs]
    if len(users) == 1 and users[0].op == "ConcatFromSequence":
        return users[0].outputs[0]
    return loop.outputs[0] if len(loop.outputs) == 1 and len(loop.inputs) == 2 else None


def _before_round_trip(rows: gs.Tensor) -> gs.Tensor:
    """Skip the Casts that widen the rows of a 16-bit table, and that narrow its lookup's."""
    widen = producer(rows, "Cast")
    if widen is None or widen.attrs["to"] != onnx_type(FLOAT32):
        return rows
    narrow = producer(widen.inputs[0], "Cast")
    # swap_lookups names its rows after the Gather's output. Any other Cast may really round.
    is_exact = narrow and narrow.inputs[0].name == f"{widen.inputs[0].name}/rows"
    return narrow.inputs[0] if narrow and is_exact else widen.inputs[0]


def _weighted(tensor: gs.Tensor, op: str) -> tuple[gs.Node | None, gs.Tensor | None]:
    """Match `op(...) * Unsqueeze(weights)` or `op(...)`, and return the node and the weights."""
    tensor = skip(tensor, "Identity")
    scaling = producer(tensor, "Mul")
    unsqueeze = scaling and producer(scaling.inputs[1], "Unsqueeze")
    if scaling and unsqueeze:
        return producer(_before_round_trip(scaling.inputs[0]), op), unsqueeze.inputs[0]
    return producer(_before_round_trip(tensor), op), None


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
        key_slice = producer(keys, "Slice")
        weight_slice = None if weights is None else producer(weights, "Slice")
        if key_slice is None or (weights is not None and weight_slice is None):
            return None
        keys = key_slice.inputs[0]
        weights = None if weight_slice is None else weight_slice.inputs[0]
    if weights is not None and scalar_value(skip(weights, "Expand")) == 1:
        weights = None
    indexed = [n.inputs[0] for n in body.nodes if n.op in ("Gather", "Slice")]
    offsets = [t for t in indexed if t.name not in own and t is not keys and t is not weights]
    if not offsets or lookup.combiner != "none":
        return None
    return _Loop(node, replace(lookup, keys=keys, rows=result, offsets=offsets[0], weights=weights))


def _length(tensor: gs.Tensor, otherwise: int) -> int:
    first = _first_size(tensor)
    return first if isinstance(first, int) else otherwise


def _trial_inputs(loop: _Loop, paddings: list[int]) -> list[tuple[gs.Tensor, NDArray[Any]]]:
    random, lookup = np.random.default_rng(0), loop.lookup
    assert lookup.offsets is not None
    count = _length(lookup.keys, _TRIAL_KEYS)
    keys = random.choice([*range(1, 9), *paddings], count)
    offsets = constant_value(lookup.offsets)
    if offsets is None:
        # The bags have unequal sizes. None is empty, because the loops get those wrong.
        bags = _length(lookup.offsets, _TRIAL_BAGS + 1) - 1
        cuts = random.choice(np.arange(1, max(count, 2)), bags - 1, replace=bags > count)
        offsets = np.concatenate([[0], np.sort(cuts), [count]])
    given = [(lookup.keys, keys), (lookup.offsets, offsets)]
    if lookup.weights is not None:
        given.append((lookup.weights, random.random(count) + 0.5))

    # The loop reads the numbers of keys and bags from earlier tensors, so those need values too.
    flat = producer(lookup.keys, "Reshape")
    if flat and len(flat.inputs[0].shape or []) == 1:
        given.append((flat.inputs[0], keys))
    if (concat := producer(lookup.offsets, "Concat")) and len(concat.inputs) == 2:
        given.append((concat.inputs[0], offsets[:-1]))
    elif alias := producer(lookup.offsets, "Identity"):
        given.append((alias.inputs[0], offsets))
    return [(tensor, np.asarray(values, tensor.dtype)) for tensor, values in given]


def _poolings(paddings: list[int]) -> Iterator[tuple[Combiner, int | None]]:
    for padding in (None, *paddings):
        yield "sum", padding
        yield "mean", padding


def _coarse_rows(lookup: Lookup, keys: NDArray[np.int64], bags: Bags | None) -> NDArray[Any]:
    """Make up rows that 16 bits hold exactly, as those of a 16-bit table are."""
    rows = np.round(fake_rows(lookup, keys, None) * 512) / 512
    return rows if bags is None else pool_rows(rows, bags, lookup.combiner)


def _identify(loop: _Loop, interpreter: Interpreter) -> tuple[Combiner, int | None] | None:
    """Find the combiner and padding key with which a pooled lookup gives the loop's result."""
    lookup = loop.lookup
    compared = [t for _, n in all_nodes(loop.node.attrs["body"], "Equal") for t in n.inputs]
    constants = {scalar_value(skip(tensor, "Cast", "CastLike")) for tensor in compared}
    paddings = sorted(value for value in constants if isinstance(value, int) and value >= 0)
    given = _trial_inputs(loop, paddings)
    values: Arrays = {tensor.name: array for tensor, array in given}
    needed = [t for node in upstream([lookup.rows], values) for t in reads(node)]
    if any(t.name not in values and isinstance(t, gs.Variable) and not t.inputs for t in needed):
        return None
    interpreter = replace(interpreter, lookup_rows=_coarse_rows)
    try:
        expected = interpreter.function([t for t, _ in given], [lookup.rows])(values)
    except HotrowError:
        return None
    keys, wanted = values[lookup.keys.name], expected[lookup.rows.name]
    weights = values[lookup.weights.name] if lookup.weights is not None else 1
    for combiner, padding in _poolings(paddings):
        trial = replace(lookup, combiner=combiner, weights=gs.Variable("trial weights"))
        found = look_up(
            trial, values | {"trial weights": weights * (keys != padding)}, _coarse_rows
        )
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
    lookup.rows.dtype, lookup.rows.shape = FLOAT32, [_first_size(lookup.rows), lookup.width]
    add_lookups(graph, [replace(lookup, combiner=combiner, offsets=offsets, weights=weights)])


def _first_size(tensor: gs.Tensor) -> int | str | None:
    return tensor.shape[0] if tensor.shape else None


def pool_bag_loops(graph: gs.Graph, interpreter: Interpreter) -> int:
    """Return how many loops were replaced. Their lookups must already be HPS_TRT nodes."""
    replaced = 0
    for scope, node in all_nodes(graph, "Loop"):
        loop = _read_loop(node)
        pooling = _identify(loop, interpreter) if loop else None
        if loop and pooling:
            _add_pooled(scope, loop.lookup, *pooling)
            replaced += 1
    graph.cleanup().toposort()
    return replaced
