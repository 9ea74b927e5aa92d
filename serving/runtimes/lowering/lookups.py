"""The native lookups as steps, on PyTorch's current stream."""

from collections.abc import Collection, Sequence

import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from hotrow.graph_surgery.ir.interpreter import look_up
from hotrow.graph_surgery.ir.lookup_nodes import Lookup
from hotrow.plugin import _native
from hotrow.plugin.lookup.table import Table
from hotrow.serving.runtimes.lowering.step import Step, Values, Workspace, torch_dtype


def _live_rows(keys: gs.Tensor, by_row: Collection[str], workspace: Workspace) -> int:
    live = workspace.live_rows
    return live.data_ptr() if live is not None and keys.name in by_row else 0


def _request(
    lookup: Lookup, table: Table, values: Values, live_rows: int, held: list[Tensor]
) -> "_native.LookupRequest":
    """Adds the output to `values`, and to `held` any copy that must outlive the launch."""
    keys = values[lookup.keys.name]
    flat, shape, pooling = keys.reshape(-1), keys.shape, _native.Pooling()
    held.append(flat)
    if lookup.combiner != "none":
        offsets, weights = (
            None if tensor is None else values[tensor.name].contiguous()
            for tensor in (lookup.offsets, lookup.weights)
        )
        if weights is not None and weights.numel() != len(flat):
            raise ValueError(f"found {weights.numel()} weights, expected {len(flat)} as of keys")
        held += [tensor for tensor in (offsets, weights) if tensor is not None]
        shape = keys.shape[:-1] if offsets is None else torch.Size([max(len(offsets) - 1, 0)])
        pooling = _native.Pooling(
            _native.Combiner.__members__[lookup.combiner],
            shape.numel(),
            0 if offsets is None else offsets.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            None,
        )
    dtype = torch_dtype(lookup.rows.dtype)
    out = values[lookup.rows.name] = keys.new_empty((*shape, lookup.width), dtype=dtype)
    return _native.LookupRequest(
        table.cache(keys.device.index),
        flat.data_ptr(),
        keys.dtype == torch.int64,
        len(flat),
        out.data_ptr(),
        dtype == torch.float16,
        pooling,
        live_rows if lookup.offsets is None else 0,
        keys.shape[1:].numel(),
        flat.stride(0),
        lookup.negative_offset,
    )


def lookup_step(
    lookups: Sequence[Lookup],
    tables: Sequence[Table],
    device: torch.device,
    by_row: Collection[str],
) -> Step:
    """On a GPU, all share one launch. Keys named in `by_row` skip the batch's padding."""

    def on_host(values: Values, _: Workspace) -> None:
        for lookup in lookups:
            arrays = {tensor.name: values[tensor.name].numpy() for tensor in lookup.inputs}
            rows = look_up(
                lookup, arrays, lambda x, k, bags: tables[x.table_id].lookup(k, None, bags)
            )
            values[lookup.rows.name] = torch.from_numpy(rows).to(torch_dtype(lookup.rows.dtype))

    def on_gpu(values: Values, workspace: Workspace) -> None:
        held: list[Tensor] = []
        requests = [
            _request(x, tables[x.table_id], values, _live_rows(x.keys, by_row, workspace), held)
            for x in lookups
        ]
        _native.lookup_many_async(requests, torch.cuda.current_stream(device).cuda_stream)

    return on_gpu if device.type == "cuda" else on_host


def interaction_step(
    node: gs.Node, tables: Sequence[Table], device: torch.device, by_row: Collection[str]
) -> Step:
    (key_source, dense_source), columns = node.inputs, node.attrs["columns"]
    cache = tables[node.attrs["table_id"]].cache(device.index)
    kernel = _native.Interaction(cache, key_source.shape[1], columns, False)

    def step(values: Values, workspace: Workspace) -> None:
        keys, dense = values[key_source.name].contiguous(), values[dense_source.name].contiguous()
        if len(dense) != len(keys):
            raise ValueError(f"found {len(dense)} dense rows, expected {len(keys)} as of the keys")
        out = values[node.outputs[0].name] = dense.new_empty((len(keys), len(columns)))
        kernel.run_async(
            keys.data_ptr(),
            keys.dtype == torch.int64,
            dense.data_ptr(),
            out.data_ptr(),
            dense.dtype == torch.float16,
            len(keys),
            _live_rows(key_source, by_row, workspace),
            torch.cuda.current_stream(device).cuda_stream,
        )

    return step
