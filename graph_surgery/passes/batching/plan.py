"""Chooses how the executor joins a model's requests, and rewrites the graph to take such a batch.

serving/backend/executor/collator.h describes the layouts. The rewritten graph takes the model's own
inputs, then the offsets of each jagged input, then the mask of padding, and last the index from
group to request. It has only those that the plan needs.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import onnx_graphsurgeon as gs

from hotrow.bundle.signature import DYNAMIC, Signature
from hotrow.graph_surgery.analysis.axes.facts import Content, RowAxis
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.batching import why_unbatched
from hotrow.graph_surgery.analysis.jagged import JaggedInput, find_jagged_inputs
from hotrow.graph_surgery.ir.lookup_nodes import add_lookups, lookups_of
from hotrow.graph_surgery.ir.nodes import INT64, LOOKUP
from hotrow.graph_surgery.passes.batching.masking import IS_PRESENT, mask_padding
from hotrow.graph_surgery.passes.batching.stacking import NotVectorisedError
from hotrow.graph_surgery.passes.batching.vectorising import vectorise
from hotrow.graph_surgery.passes.lookups import merge_lookups
from hotrow.graph_surgery.passes.simplify import simplify

OFFSETS = "hotrow/offsets_"
"""With its number, this names the new input that has a jagged input's offsets."""


@dataclass(frozen=True)
class BatchPlan:
    layout: Literal["whole", "rows", "groups"]
    shared: list[str] = field(default_factory=list)
    """For groups: the inputs that have no axis of candidates."""
    candidate_axis: int = 0
    why_not_joined: str = ""
    """For groups: why each batch holds only one request, which is still split and padded."""
    padded: list[str] = field(default_factory=list)
    """The inputs whose second axis may be padded, because the graph takes a mask for it."""
    jagged: list[JaggedInput] = field(default_factory=list)

    def describe(self, signature: Signature) -> dict[str, Any]:
        """Return the plan as the executor reads it, with positions in place of names."""
        position = [spec.name for spec in signature.inputs].index
        return {
            "layout": self.layout,
            "shared": [position(name) for name in self.shared],
            "candidate_axis": self.candidate_axis,
            "is_stacked": self.is_stacked,
            "padded": [position(name) for name in self.padded],
            "jagged": [
                {
                    "values": list(map(position, e.values)),
                    "bounds": position(e.bounds),
                    "kind": e.kind,
                }
                for e in self.jagged
            ],
        }

    def is_per_request(self, name: str) -> bool:
        """For groups: whether an input of the rewritten graph has one entry for each request."""
        return name in (*self.shared, IS_PRESENT)

    @property
    def is_stacked(self) -> bool:
        """Whether the graph's tensors have gained a leading axis of requests or groups."""
        return self.layout == "groups" and not self.why_not_joined


def _with_free_second_axis(graph: gs.Graph) -> list[list[str]]:
    """Group the inputs whose second axis is free by the name of that axis."""
    groups: dict[object, list[str]] = {}
    for tensor in graph.inputs:
        if len(tensor.shape) > 1 and not (isinstance(size := tensor.shape[1], int) and size > 0):
            groups.setdefault(size if isinstance(size, str) and size else tensor.name, []).append(
                tensor.name
            )
    return list(groups.values())


def _find_candidate_inputs(graph: gs.Graph) -> list[str]:
    """Recognise a model whose inputs are either [users, ...] or [users, candidates, ...]."""
    for names in _with_free_second_axis(graph):
        analysis = AxisAnalysis(graph, names, axis=1)
        results = [analysis[output] for output in graph.outputs]
        if len(names) < len(graph.inputs) and all(
            facts.content is Content.PER_ROW and facts.rows == RowAxis(1) for facts in results
        ):
            return names
    return []


def _pad_a_history(
    graph: gs.Graph, among: list[str], row_inputs: list[str], axis: int = 0
) -> list[str]:
    """Mask the first axis of histories for which that works, and return the inputs that have it."""
    histories = [names for names in _with_free_second_axis(graph) if set(names) <= set(among)]
    if not histories:
        return []
    for node in [node for node in graph.nodes if node.op == LOOKUP]:
        for lookup in lookups_of(node):
            add_lookups(graph, [lookup])
    graph.cleanup().toposort()
    rows = AxisAnalysis(graph, row_inputs, axis)
    padded = next((names for names in histories if mask_padding(graph, names, rows)), [])
    merge_lookups(graph)
    return padded


def _take_offsets_as_inputs(graph: gs.Graph, jagged: list[JaggedInput]) -> None:
    """The executor has to compute the offsets to join requests, so the graph need not."""
    offsets: dict[str, gs.Tensor] = {}
    for number, each in enumerate(jagged):
        graph.inputs.append(gs.Variable(f"{OFFSETS}{number}", INT64, [None]))
        offsets |= dict.fromkeys(each.lookups, graph.inputs[-1])
    for node in [node for node in graph.nodes if node.op == LOOKUP]:
        lookups = [
            replace(e, offsets=offsets.get(e.rows.name, e.offsets)) for e in lookups_of(node)
        ]
        add_lookups(graph, lookups)
    graph.cleanup().toposort()


def _plan_groups(graph: gs.Graph, candidates: list[str], axis: int) -> tuple[gs.Graph, BatchPlan]:
    shared = [tensor.name for tensor in graph.inputs if tensor.name not in candidates]
    plan, stacked = BatchPlan("groups", shared, axis), graph.copy()
    for tensor in stacked.inputs if axis else ():
        tensor.shape = [1, *tensor.shape[1:]]  # The executor makes each user a request of its own.
    simplify(stacked, AxisAnalysis(stacked, candidates, axis), "hotrow/plain")
    padded = _pad_a_history(stacked, shared, candidates, axis)
    try:
        vectorise(stacked, AxisAnalysis(stacked, candidates, axis), [*shared, IS_PRESENT])
    except NotVectorisedError as error:
        return graph, replace(plan, why_not_joined=str(error))
    return stacked, replace(plan, padded=padded)


def plan_batches(graph: gs.Graph, signature: Signature) -> tuple[gs.Graph, BatchPlan]:
    """`signature` has the verdict of `with_batching_verdict`. This may change `graph`."""
    rows = [spec.name for spec in signature.inputs if spec.name not in signature.shared]
    if signature.jagged and signature.independent_rows and not signature.shared:
        if why_unbatched(graph):
            return graph, BatchPlan("whole")
        jagged = find_jagged_inputs(graph)
        _take_offsets_as_inputs(graph, jagged)
        return graph, BatchPlan("rows", jagged=jagged)
    if not signature.can_split:
        return graph, BatchPlan("whole")
    if signature.shared:
        return _plan_groups(graph, rows, 0)
    if not any(DYNAMIC in spec.shape[1:2] for spec in signature.inputs):
        return graph, BatchPlan("rows")
    if candidates := _find_candidate_inputs(graph):
        stacked, plan = _plan_groups(graph, candidates, 1)
        if plan.is_stacked:
            return stacked, plan
    return graph, BatchPlan("rows", padded=_pad_a_history(graph, rows, rows))
