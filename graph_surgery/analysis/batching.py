"""Decides whether a model's requests may be split, joined and padded along their first axis."""

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.encoded_inputs import names_in_graph
from hotrow.graph_surgery.analysis.axes.facts import Content, RowAxis
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.jagged import as_row_by_row, find_jagged_inputs
from hotrow.graph_surgery.ir.nodes import INTERACTION
from hotrow.graph_surgery.ir.protos import import_graph, read_self_contained_model

# The axis names that tf2onnx and PyTorch's two exporters invent when the user gives none.
_INVENTED_NAME = re.compile(r"unk__\d+|s\d+|.*_dynamic_axes_\d+|")
TRIAL_VETO = "a trial gave different scores for made-up rows when they were split"
USER_VETO = "the model was converted with --no-independent-rows"
VETOES = (TRIAL_VETO, USER_VETO)


def _has_free_first_axis(tensor: gs.Tensor) -> bool:
    if not tensor.shape:
        return False
    return not isinstance(tensor.shape[0], int) or tensor.shape[0] <= 0


def _is_named(size: object) -> bool:
    return isinstance(size, str) and not _INVENTED_NAME.fullmatch(size)


def has_own_axis_name(graph: gs.Graph, name: str, others: Collection[str]) -> bool:
    """Tell whether the model's author named this input's first axis apart from all the others'."""
    axes = {tensor.name: tensor.shape[0] for tensor in graph.inputs if tensor.shape}
    is_named = all(_is_named(axes[each]) for each in (name, *others))
    return is_named and axes[name] not in {axes[other] for other in others}


def why_no_batch_axis(graph: gs.Graph, shared: Collection[str] = ()) -> str:
    """Name an input or output whose declared shape rules batching out, or return ""."""
    for kind, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        for tensor in tensors:
            if tensor.name not in shared and not _has_free_first_axis(tensor):
                return f"{kind} {tensor.name} has no first axis of variable size"
    return ""


class _Groups:
    """A union-find structure over input names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._group_of = {name: frozenset([name]) for name in names}

    def __getitem__(self, name: str) -> frozenset[str]:
        return self._group_of[name]

    def join(self, names: Iterable[str]) -> None:
        joined = frozenset().union(*(self._group_of[name] for name in names))
        self._group_of.update(dict.fromkeys(joined, joined))


def _join_inputs_that_must_be_equal(
    graph: gs.Graph, analysis: AxisAnalysis, groups: _Groups
) -> None:
    """Concatenation does not broadcast, so it fails unless its parts have equally many rows."""
    # For each tensor, an input that always has as many rows as it.
    follows = {tensor.name: tensor.name for tensor in graph.inputs}
    for node in graph.nodes:
        with_rows = [tensor for tensor in node.inputs if tensor.name and analysis[tensor].rows]
        leaders = [follows[tensor.name] for tensor in with_rows if tensor.name in follows]
        if node.op in ("Concat", INTERACTION):
            groups.join(leaders)
        elif node.op == "Expand" or len(leaders) < len(with_rows):
            continue
        for position, output in enumerate(node.outputs):
            # A merged lookup node has one output for each tensor of keys.
            own = [leaders[position]] if 1 < len(node.outputs) == len(leaders) else leaders
            if len({groups[name] for name in own}) == 1:
                follows[output.name] = own[0]


def _why_several_batches(graph: gs.Graph, analysis: AxisAnalysis) -> str:
    """Find inputs whose first axes may differ in a valid request, such as one user and N items.

    A batched model refuses such a request. So first axes count as one batch only if the model
    gives them one name, forces them to be equal, or leaves them unnamed and combines them.
    """
    axis_names = {t.name: t.shape[0] for t in graph.inputs if analysis[t].rows}
    groups = _Groups(axis_names)
    unnamed = set()
    for name, axis_name in axis_names.items():
        if isinstance(axis_name, str) and axis_name:
            groups.join(other for other in axis_names if axis_names[other] == axis_name)
        if not _is_named(axis_name):
            unnamed.add(name)
    _join_inputs_that_must_be_equal(graph, analysis, groups)
    used: set[str] = set()
    for output in graph.outputs:
        combined = analysis[output].inputs.intersection(axis_names)
        groups.join([*(combined & unnamed), *sorted(combined - unnamed)[:1]])
        used |= combined
    names = [name for name in axis_names if name in used]
    for name in names[1:]:
        if name not in groups[names[0]]:
            return f"the first axes of inputs {names[0]} and {name} may differ in size"
    return ""


def jagged_names(graph: gs.Graph) -> list[str]:
    """Name the inputs that do not have one entry for each row, because they are jagged."""
    names = []
    for each in find_jagged_inputs(graph):
        names += [*each.values, *([each.bounds] if each.kind == "offsets" else [])]
    return names


def why_unbatched(graph: gs.Graph, shared: Collection[str] = ()) -> str:
    """Return why the graph's rows are not proved independent, or "" if they are."""
    if not shared and (jagged := find_jagged_inputs(graph)):
        graph = as_row_by_row(graph, jagged) or graph
    row_inputs = [tensor for tensor in graph.inputs if tensor.name not in shared]
    if not all(map(_has_free_first_axis, row_inputs)):
        return why_no_batch_axis(graph, shared)
    analysis = AxisAnalysis(graph, [tensor.name for tensor in row_inputs])
    for output in graph.outputs:
        facts = analysis[output]
        if facts.content is Content.MIXED:
            return facts.cause
        if facts.content is not Content.PER_ROW or facts.rows != RowAxis(0):
            maker = f", made by {output.inputs[0].op}," if output.inputs else ""
            return f"output {output.name}{maker} does not have one entry for each row"
    return why_no_batch_axis(graph, shared) or _why_several_batches(graph, analysis)


@functools.lru_cache(maxsize=64)
def _examine_file(
    path: Path, _version: tuple[int, ...], shared: tuple[str, ...]
) -> tuple[str, list[str]]:
    graph = import_graph(read_self_contained_model(path))
    return why_unbatched(graph, shared), jagged_names(graph)


def with_batching_verdict(bundle: Bundle) -> Bundle:
    """Return the bundle with `independent_rows` and `why_unbatched` set from its graph.

    The manifest may come from a release that had no analysis, so its verdict can forbid batching
    but cannot permit it, unless the user vouched for the model.
    """
    manifest, path = bundle.manifest, bundle.graph_path
    if manifest.rows_vouched_for or (manifest.why_unbatched and not manifest.independent_rows):
        return bundle
    status = path.stat()
    version = status.st_ino, status.st_size, status.st_ctime_ns
    shared = names_in_graph(manifest.shared, manifest.encoded_inputs)
    reason, jagged = _examine_file(path, version, tuple(shared))
    if not reason and not manifest.independent_rows:
        reason = TRIAL_VETO
    verdict = {"independent_rows": not reason, "why_unbatched": reason, "jagged": jagged}
    return replace(bundle, manifest=manifest.model_copy(update=verdict))
