"""Decides whether a model's requests may be split, joined and padded along their first axis."""

import functools
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnx_graphsurgeon as gs

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import GRAPH
from hotrow.graph_surgery.analysis.axes.facts import Content, RowAxis
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.ir.nodes import INTERACTION
from hotrow.graph_surgery.ir.protos import import_graph, read_self_contained_model

# The axis names that tf2onnx and PyTorch's two exporters invent when the user gives none.
_INVENTED_NAME = re.compile(r"unk__\d+|s\d+|.*_dynamic_axes_\d+|")
TRIAL_VETO = "a trial gave different scores for made-up rows when they were split"


def _has_free_first_axis(tensor: gs.Tensor) -> bool:
    if not tensor.shape:
        return False
    return not isinstance(tensor.shape[0], int) or tensor.shape[0] <= 0


def why_no_batch_axis(graph: gs.Graph) -> str:
    """Name an input or output whose declared shape rules batching out, or return ""."""
    for kind, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        for tensor in tensors:
            if not _has_free_first_axis(tensor):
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
    axis_names = {tensor.name: tensor.shape[0] for tensor in graph.inputs}
    groups = _Groups(axis_names)
    unnamed = set()
    for name, axis_name in axis_names.items():
        if isinstance(axis_name, str) and axis_name:
            groups.join(other for other in axis_names if axis_names[other] == axis_name)
        if not isinstance(axis_name, str) or _INVENTED_NAME.fullmatch(axis_name):
            unnamed.add(name)
    _join_inputs_that_must_be_equal(graph, analysis, groups)
    used: set[str] = set()
    for output in graph.outputs:
        combined = analysis[output].inputs
        groups.join([*(combined & unnamed), *sorted(combined - unnamed)[:1]])
        used |= combined
    names = [name for name in axis_names if name in used]
    for name in names[1:]:
        if name not in groups[names[0]]:
            return f"the first axes of inputs {names[0]} and {name} may differ in size"
    return ""


def why_unbatched(graph: gs.Graph) -> str:
    """Return why the graph's rows are not proved independent, or "" if they are."""
    row_inputs = [tensor.name for tensor in graph.inputs if _has_free_first_axis(tensor)]
    if len(row_inputs) < len(graph.inputs):
        return why_no_batch_axis(graph)
    analysis = AxisAnalysis(graph, row_inputs)
    for output in graph.outputs:
        facts = analysis[output]
        if facts.content is Content.MIXED:
            return facts.cause
        if facts.content is not Content.PER_ROW or facts.rows != RowAxis(0):
            maker = f", made by {output.inputs[0].op}," if output.inputs else ""
            return f"output {output.name}{maker} does not have one entry for each row"
    return why_no_batch_axis(graph) or _why_several_batches(graph, analysis)


@functools.lru_cache(maxsize=64)
def _why_file_is_unbatched(path: Path, _version: tuple[int, ...]) -> str:
    return why_unbatched(import_graph(read_self_contained_model(path)))


def with_batching_verdict(bundle: Bundle) -> Bundle:
    """Return the bundle with `independent_rows` and `why_unbatched` set from its graph.

    The manifest may come from a release that had no analysis, so its verdict can forbid batching
    but cannot permit it, unless the user vouched for the model.
    """
    manifest, path = bundle.manifest, bundle.folder / GRAPH
    if manifest.rows_vouched_for or (manifest.why_unbatched and not manifest.independent_rows):
        return bundle
    status = path.stat()
    reason = _why_file_is_unbatched(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    if not reason and not manifest.independent_rows:
        reason = TRIAL_VETO
    verdict = {"independent_rows": not reason, "why_unbatched": reason}
    return replace(bundle, manifest=manifest.model_copy(update=verdict))
