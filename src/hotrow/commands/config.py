"""`hotrow config`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Work with HPS configurations.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def check(
    path: Annotated[Path, typer.Argument(metavar="HPS.json")],
    tables: Annotated[bool, typer.Option(help="Check the tables' files too.")] = True,
) -> None:
    """Validate a configuration, without connecting to anything."""
    from hotrow.hps_config.config import read_config
    from hotrow.hps_config.table import count_rows

    for model in read_config(path).models:
        for table_id, width in enumerate(model.embedding_vecsize_per_table):
            size = f"width {width}"
            if tables:
                size = f"{count_rows(model.table_folder(table_id, path), width):,} rows x {width}"
            print(f"{model.model}, table {table_id} ({model.table_name(table_id)}): {size}")
    print(f"{path} is valid")
