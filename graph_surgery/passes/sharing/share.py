"""Turns a model that was written row by row into one that takes its shared inputs once."""

from collections.abc import Sequence

import onnx_graphsurgeon as gs

from hotrow.bundle.signature import DYNAMIC, Signature
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.axes.propagate import AxisAnalysis
from hotrow.graph_surgery.analysis.batching import VETOES, has_own_axis_name, why_unbatched
from hotrow.graph_surgery.ir.builder import Builder, remove_identities
from hotrow.graph_surgery.passes.sharing.broadcasting import Broadcasting
from hotrow.graph_surgery.passes.sharing.hoisting import Hoisting
from hotrow.graph_surgery.passes.sharing.work import Work, work_for_each_row
from hotrow.graph_surgery.passes.simplify import simplify


def _check_names(signature: Signature, shared: Sequence[str]) -> None:
    specs = {spec.name: spec for spec in signature.inputs}
    for name in shared:
        if name not in specs:
            raise HotrowError(f"--shared: found {name!r}, expected one of {', '.join(specs)}")
        if specs[name].shape[:1] not in ([DYNAMIC], [1]):
            raise HotrowError(
                f"--shared: input {name} has the shape {specs[name].shape}, but its first axis "
                "must be free or 1; export the model with a dynamic batch axis"
            )
        if name in signature.jagged:
            raise HotrowError(
                f"--shared: input {name} is jagged, so it has no axis of rows; give the model a "
                "padded input in its place"
            )
    others = [spec for spec in signature.inputs if spec.name not in shared]
    if not any(
        spec.shape[:1] == [DYNAMIC] and spec.name not in signature.jagged for spec in others
    ):
        raise HotrowError(
            "--shared leaves no input with a free first axis, so nothing holds the candidates"
        )


def compute_once(graph: gs.Graph, repeated: Sequence[str], candidates: Sequence[str]) -> None:
    """Give the `repeated` inputs a first axis of 1, and run what follows from them for one row."""
    simplify(graph, AxisAnalysis(graph, [*repeated, *candidates]), "hotrow/simple")
    analysis, nodes = AxisAnalysis(graph, [*repeated, *candidates]), list(graph.nodes)
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    builder = Builder(graph, "hotrow/shared")
    hoisting = Hoisting(builder, analysis, builder.sizes(inputs[candidates[0]], [0]))
    hoisting.run(nodes, [inputs[name] for name in repeated])
    Broadcasting(builder, analysis, hoisting.repeated, hoisting.row_count).run(nodes)
    graph.cleanup().toposort()
    remove_identities(graph)


def _describe(before: Work, after: Work) -> str:
    moved = max(0, before.multiplications - after.multiplications)
    share = moved / max(1, before.multiplications)
    return (
        f"the shared side runs once for each request: {moved:,} of each row's "
        f"{before.multiplications:,} multiplications ({share:.0%}) "
        f"and {before.keys - after.keys:,} of its {before.keys:,} lookups"
    )


def share_inputs(
    graph: gs.Graph, signature: Signature, shared: Sequence[str]
) -> tuple[Signature, str]:
    """Return the new signature, and a line that says how much work has moved.

    Inputs that the model declares with a first axis of 1 are shared without being named, if the
    other inputs' rows are then independent.
    """
    specs = signature.inputs
    names = [spec.name for spec in specs if spec.name in shared or spec.shape[:1] == [1]]
    candidates = [
        spec.name
        for spec in specs
        if spec.shape[:1] == [DYNAMIC] and spec.name not in (*names, *signature.jagged)
    ]
    is_vetoed = signature.why_unbatched in VETOES
    if shared:
        _check_names(signature, shared)
    elif not names or not candidates or is_vetoed or why_unbatched(graph, names):
        return signature, ""
    free = [t for t in graph.inputs if t.name in names and t.shape[0] != 1]
    # A model that names the axis differently from the candidates' already takes a single user.
    repeated = [t.name for t in free if not has_own_axis_name(graph, t.name, candidates)]
    for tensor in free:
        if tensor.name not in repeated:
            tensor.shape = [1, *tensor.shape[1:]]
    report = f"the model already takes {', '.join(names)} once for each request"
    if repeated:
        before = work_for_each_row(graph, [*repeated, *candidates])
        compute_once(graph, repeated, candidates)
        report = _describe(before, work_for_each_row(graph, candidates))
    if is_vetoed or signature.rows_vouched_for:
        reason = signature.why_unbatched
    else:
        reason = why_unbatched(graph, names)
    changes = {
        "inputs": [
            spec.model_copy(update={"shape": [1, *spec.shape[1:]]}) if spec.name in names else spec
            for spec in specs
        ],
        "shared": names,
        "repeated_in_source": repeated,
        "independent_rows": not reason,
        "why_unbatched": reason,
    }
    return signature.model_copy(update=changes), report
