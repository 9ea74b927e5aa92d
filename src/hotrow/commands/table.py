"""`hotrow table`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Inspect, compare and convert key/vector tables.", no_args_is_help=True)
DiscardUpdates = Annotated[
    bool,
    typer.Option(
        "--discard-updates", help="Replace the output even if that deletes its tables' update logs."
    ),
]


@app.command()
def info(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A table's folder, or a bundle.")
    ],
) -> None:
    """Print a table's size and ranges, with its updates applied."""
    from hotrow.pipelines.table import table_folders
    from hotrow.plugin.updates.stored_table import StoredTable

    for table in table_folders(folder):
        print(f"{table}: {StoredTable.open(table).describe()}")


@app.command()
def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A table's folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later export of that table.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the changes as a delta for `hotrow update`."),
    ] = None,
) -> None:
    """Count the rows that differ between two tables, and optionally write them as a delta."""
    from hotrow.pipelines.table import compare_tables

    found = compare_tables(old, new, out)
    changed = len(found.upserts) - found.added
    print(f"{found.added:,} rows added, {changed:,} changed, {len(found.deleted):,} deleted")
    if out:
        print(f"wrote {out}")


@app.command("import")
def import_(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="Parquet, .npz, .npy, a model's checkpoint, or a table's folder."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The table folder to write.")],
    name: Annotated[
        str | None, typer.Option(help="The column, array or weight that holds the vectors.")
    ] = None,
    keys: Annotated[
        str | None, typer.Option(help="The column or array that holds the keys, or an .npy file.")
    ] = None,
    storage: Annotated[
        str,
        typer.Option(metavar="TYPE", help="Store the rows as fp32, fp16, bf16, int8 or int4."),
    ] = "fp32",
    discard_updates: DiscardUpdates = False,
) -> None:
    """Write a table from a file. If there are no keys, each row's number is its key."""
    from hotrow.pipelines.table import import_table

    table = import_table(file, out, name, keys, storage, discard_updates)
    print(f"wrote {out}: {table.describe()}")


@app.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A table's folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .npz or .parquet file to write.")],
) -> None:
    """Write a table, with its updates applied, as the arrays or columns `key` and `vector`."""
    from hotrow.pipelines.table import export_table_to_file

    table = export_table_to_file(folder, out)
    print(f"wrote {out}: {len(table.keys):,} rows x {table.width}")
