"""Turns a request to a bundle into the rows that its source model takes.

A bundle may take the user's inputs once for a request, and look the items' features up by itself.
The source model needs both written out for each row.
"""

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import TABLES
from hotrow.bundle.items import ITEM_FOUND, ITEM_TABLE, Items, candidate_axes
from hotrow.bundle.signature import Arrays, Signature
from hotrow.graph_surgery.analysis.sample_inputs import Run
from hotrow.plugin.updates.stored_table import StoredTable


def source_input_names(bundle: Bundle) -> list[str]:
    manifest = bundle.manifest
    return [s.name for s in (*manifest.inputs, *(manifest.items.columns if manifest.items else ()))]


def _joining_items(bundle: Bundle, items: Items, run: Run) -> Run:
    table = StoredTable.open(bundle.folder / TABLES / ITEM_TABLE, items.width)
    order = np.argsort(table.keys)
    axes = candidate_axes(next(s.shape for s in bundle.manifest.inputs if s.name == items.key))

    def run_joined(inputs: Arrays) -> Arrays:
        ids = inputs[items.key].astype(np.int64).reshape(-1)
        at = np.searchsorted(table.keys, ids, sorter=order)
        found = at < len(order)
        found[found] = table.keys[order[at[found]]] == ids[found]
        rows = np.zeros((len(ids), items.width), np.float32)
        rows[found] = table.rows(order[at[found]])
        shape = inputs[items.key].shape[:axes]
        outputs = run(inputs | items.decode(rows.reshape(*shape, items.width)))
        return outputs | {ITEM_FOUND: found.reshape(shape)}

    return run_joined


def _repeating_shared(signature: Signature, run: Run) -> Run:
    shared, repeated = signature.shared, signature.repeated_in_source

    def run_repeated(inputs: Arrays) -> Arrays:
        rows = next((len(a) for name, a in inputs.items() if name not in shared and a.ndim), 1)
        return run(inputs | {name: np.repeat(inputs[name], rows, axis=0) for name in repeated})

    return run_repeated


def on_bundle_requests(bundle: Bundle, run: Run) -> Run:
    """Wrap `run`, the source model, so that it takes and returns what the bundle does."""
    manifest = bundle.manifest
    if manifest.items:
        run = _joining_items(bundle, manifest.items, run)
    return _repeating_shared(manifest, run) if manifest.shared else run
