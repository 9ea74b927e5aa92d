"""The native lookups as steps, on PyTorch's current stream."""

from collections.abc import Sequence

import onnx_graphsurgeon as gs
import torch

from hotrow.hps_config.table import as_keys
from hotrow.plugin import _native
from hotrow.plugin.table import Table
from hotrow.serving.runtimes.lowering.step import Step, Target, Values, Workspace

# What conversion puts in front of a table to give negative indices their ONNX meaning.
_ELEMENTWISE = ("Add", "Cast", "Less", "Where")


def _follows_the_batch(keys: gs.Tensor) -> bool:
    """Whether row i is known to come from row i of an input, so that padding can be skipped."""
    if not keys.inputs:
        return not isinstance(keys, gs.Constant)
    node = keys.inputs[0]
    operands = [t for t in node.inputs if not (isinstance(t, gs.Constant) and not t.shape)]
    return node.op in _ELEMENTWISE and bool(operands) and all(map(_follows_the_batch, operands))


def _live_rows(follows_the_batch: bool, workspace: Workspace) -> int:
    live = workspace.live_rows
    return live.data_ptr() if follows_the_batch and live is not None else 0


def lookup_step(nodes: Sequence[gs.Node], tables: Sequence[Table], target: Target) -> Step:
    """On a GPU, all of `nodes` share one launch."""
    jobs = [(n.inputs[0], tables[n.attrs["table_id"]], n.outputs[0].name) for n in nodes]
    by_row = {keys.name: _follows_the_batch(keys) for keys, _, _ in jobs}

    def on_host(values: Values, _: Workspace) -> None:
        for keys, table, result in jobs:
            values[result] = torch.from_numpy(table.lookup(as_keys(values[keys.name].numpy())))

    def on_gpu(values: Values, workspace: Workspace) -> None:
        requests = []
        for source, table, result in jobs:
            # Kept in the values, so that a copy outlives the launch.
            keys = values[source.name] = values[source.name].contiguous()
            out = values[result] = keys.new_empty(
                (*keys.shape, table.config.width), dtype=target.dtype
            )
            requests.append(
                _native.LookupRequest(
                    table.cache(target.device.index),
                    keys.data_ptr(),
                    keys.dtype == torch.int64,
                    keys.numel(),
                    out.data_ptr(),
                    target.dtype == torch.float16,
                    _native.Pooling(),
                    _live_rows(by_row[source.name], workspace),
                    keys.shape[1:].numel(),
                )
            )
        _native.lookup_many_async(requests, torch.cuda.current_stream(target.device).cuda_stream)

    return on_gpu if target.is_gpu else on_host


def interaction_step(node: gs.Node, tables: Sequence[Table], target: Target) -> Step:
    (key_source, dense_source), columns = node.inputs, node.attrs["columns"]
    cache = tables[node.attrs["table_id"]].cache(target.device.index)
    kernel = _native.Interaction(cache, key_source.shape[1], columns, False)
    by_row = _follows_the_batch(key_source)

    def step(values: Values, workspace: Workspace) -> None:
        keys = values[key_source.name].contiguous()
        dense = values[dense_source.name].to(target.dtype).contiguous()
        if len(dense) != len(keys):
            raise ValueError(f"found {len(dense)} dense rows, expected {len(keys)} as of the keys")
        out = values[node.outputs[0].name] = dense.new_empty((len(keys), len(columns)))
        kernel.run_async(
            keys.data_ptr(),
            keys.dtype == torch.int64,
            dense.data_ptr(),
            out.data_ptr(),
            target.dtype == torch.float16,
            len(keys),
            _live_rows(by_row, workspace),
            torch.cuda.current_stream(target.device).cuda_stream,
        )

    return step
