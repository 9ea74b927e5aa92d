"""Finds tables whose rows are also stored in a bundle's graph, where updates cannot reach them.

A retrieval model looks items up in a table and also multiplies by that table. Exporters often
fold the transpose, a slice or a normalisation into a separate constant, so the graph's structure
does not show the link. The copy is therefore recognised by its values: rows sampled from the
table's files are searched for in each constant.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from hotrow.bundle.bundle import Bundle, TableRecord
from hotrow.bundle.table_files import chunk_slices, map_table
from hotrow.graph_surgery.ir.nodes import constants_of
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph

_SAMPLED_ROWS = 256
# A constant with fewer rows than this, and than the table, could match by chance.
_FEWEST_ROWS = 8
# Narrower rows point in the same direction too often for a match to mean anything.
_NARROWEST_DIRECTION = 4


def _as_matrices(values: NDArray[Any], width: int) -> Iterator[NDArray[Any]]:
    """Yield each way of reading a constant as rows of `width` values: plain and transposed."""
    sizes = [size for size in values.shape if size != 1]
    if width == 1:
        if len(sizes) == 1:
            yield values.reshape(-1, 1)
        return
    if len(sizes) < 2:
        return
    if values.size == sizes[0] * width:
        yield values.reshape(-1, width)
    if values.size == sizes[-1] * width:
        yield values.reshape(width, -1).T


def _as_bytes(rows: NDArray[Any]) -> NDArray[np.void]:
    """View each row as a single item, so that whole rows can be compared."""
    rows = np.ascontiguousarray(rows)
    return rows.view(np.dtype((np.void, rows.shape[1] * rows.itemsize))).ravel()


def _directions(rows: NDArray[Any]) -> NDArray[np.float16]:
    """Scale the rows to unit length, and round them so that rescaled copies compare equal."""
    wide = rows.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.asarray(wide / np.linalg.norm(wide, axis=1, keepdims=True), np.float16)


def _holds_rows(matrix: NDArray[Any], sample: NDArray[np.float32], table_rows: int) -> bool:
    if len(matrix) < min(_FEWEST_ROWS, table_rows):
        return False
    if len(sample) == 1:  # The rows are all alike, so finding one of them would prove nothing.
        return len(matrix) == table_rows and bool((matrix == sample).all())
    width = sample.shape[1]
    with np.errstate(over="ignore"):
        exact_sample = _as_bytes(sample.astype(matrix.dtype))
    direction_sample = _as_bytes(_directions(sample))
    exact_matches: set[bytes] = set()
    direction_matches: set[bytes] = set()
    for part in chunk_slices(len(matrix), width):
        rows = matrix[part]
        exact_matches.update(exact_sample[np.isin(exact_sample, _as_bytes(rows))].tolist())
        if width >= _NARROWEST_DIRECTION:
            found = np.isin(direction_sample, _as_bytes(_directions(rows)))
            direction_matches.update(direction_sample[found].tolist())
    # A constant that holds a part of the table holds about that share of the sample.
    expected = len(sample) * min(1, len(matrix) / table_rows)
    return max(len(exact_matches), len(direction_matches)) >= max(2, expected / 2)


def find_copy(
    graph: gs.Graph, table: TableRecord, rows_at: Callable[[NDArray[np.int64]], NDArray[np.float32]]
) -> str | None:
    """Say what holds a copy of the table, if anything does. `rows_at` reads its rows by number."""
    positions = np.linspace(0, table.rows - 1, min(table.rows, _SAMPLED_ROWS)).astype(np.int64)
    sample = np.unique(rows_at(positions), axis=0)
    for constant in constants_of(graph):
        matrices = (
            _as_matrices(constant.values, table.width) if "float" in str(constant.dtype) else ()
        )
        if any(_holds_rows(matrix, sample, table.rows) for matrix in matrices):
            users = " and ".join(sorted({node.op for node in constant.outputs}))
            return f"the constant {constant.name!r}, a weight of {users}"
    return None


def tables_copied_into_graph(bundle: Bundle) -> dict[str, str]:
    """Map the name of each table that has a copy in the graph to what holds that copy."""
    graph, copies = import_graph(read_bundle_graph(bundle)), {}
    for table_id, table in enumerate(bundle.manifest.tables):
        _, vectors = map_table(bundle.table_folder(table_id), table.width)
        # Rounded rows no longer equal their copy, so `convert` has looked for it beforehand.
        if holder := table.copy_in_graph or find_copy(graph, table, vectors.__getitem__):
            copies[table.name] = holder
    return copies
