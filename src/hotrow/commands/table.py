"""`hotrow table`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from hotrow.common.errors import HotrowError

app = typer.Typer(help="Inspect, compare and convert key/vector tables.", no_args_is_help=True)
Folder = Annotated[Path, typer.Argument(metavar="FOLDER", help="A table's folder.")]


def _check_apart(out: Path, *inputs: Path) -> None:
    for path in inputs:
        if out.resolve().is_relative_to(path.resolve()) or path.resolve().is_relative_to(
            out.resolve()
        ):
            raise HotrowError(f"--out: found {out}, expected a path apart from {path}")


@app.command()
def info(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A table's folder, or a bundle.")
    ],
) -> None:
    """Print a table's size and ranges, with its updates applied."""
    from hotrow.bundle.bundle import MANIFEST, Bundle
    from hotrow.plugin.updates.stored_table import StoredTable

    folders = [folder]
    if (folder / MANIFEST).exists():
        bundle = Bundle.open(folder)
        folders = list(map(bundle.table_folder, range(len(bundle.manifest.tables))))
    for each in folders:
        print(f"{each}: {StoredTable.open(each).describe()}")


@app.command()
def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A table's folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later export of that table.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write the delta, for `hotrow update`.")
    ] = None,
) -> None:
    """Count what turns one table into another, and write it as a delta."""
    import numpy as np

    from hotrow.bundle.delta import write_delta
    from hotrow.bundle.table_files import chunk_slices
    from hotrow.plugin.updates.stored_table import Difference, StoredTable

    if out:
        _check_apart(out, old, new)
    table = StoredTable.open(new)
    found = Difference.between(StoredTable.open(old), table)
    changed = len(found.upserts) - found.added
    print(f"{found.added:,} rows added, {changed:,} changed, {len(found.deleted):,} deleted")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        # The changed rows may be most of a table, so they gather on disk.
        with tempfile.TemporaryFile(dir=out.parent) as file:
            for part in chunk_slices(len(found.upserts), table.width):
                table.rows(found.upserts[part]).tofile(file)
            flat = np.memmap(file, np.float32, "r") if len(found.upserts) else np.empty(0)
            write_delta(
                out, table.keys[found.upserts], flat.reshape(-1, table.width), found.deleted
            )
        print(f"wrote {out}")


@app.command("import")
def import_(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Parquet, .npz, .npy, or a model's checkpoint.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The table's folder, to write.")],
    name: Annotated[
        str | None, typer.Option(help="The column, array or weight that holds the vectors.")
    ] = None,
    keys: Annotated[
        str | None, typer.Option(help="The column or array of keys, or else an .npy file of them.")
    ] = None,
) -> None:
    """Write a table from a file. Without keys, a row's key is its number."""
    from hotrow.graph_surgery.importers.interchange import import_file
    from hotrow.plugin.updates.stored_table import StoredTable

    _check_apart(out, file)
    import_file(file, out, name, keys)
    print(f"wrote {out}: {StoredTable.open(out).describe()}")


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="An .npz or .parquet file, to write.")],
) -> None:
    """Write a table, with its updates applied, as the arrays or columns `key` and `vector`."""
    from hotrow.graph_surgery.importers.interchange import export_file
    from hotrow.plugin.updates.stored_table import StoredTable

    _check_apart(out, folder)
    table = StoredTable.open(folder)
    export_file(table, out)
    print(f"wrote {out}: {len(table.keys):,} rows x {table.width}")
