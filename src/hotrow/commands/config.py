"""`hotrow config`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from hotrow.plugin._native import TableConfig

app = typer.Typer(help="Work with HPS configurations.", no_args_is_help=True, rich_markup_mode=None)
ConfigArgument = Annotated[Path, typer.Argument(metavar="HPS.json")]


def _title(table: "TableConfig") -> str:
    return f"{table.model}, table {table.table_id} ({table.name})"


@app.command()
def check(
    path: ConfigArgument,
    tables: Annotated[bool, typer.Option(help="Check the tables' files too.")] = True,
) -> None:
    """Validate a configuration, without connecting to anything."""
    from hotrow.pipelines.config import check_config

    for table, size in check_config(path, check_files=tables):
        print(f"{_title(table)}: {size}")
    print(f"{path} is valid")


def _format_bytes(size: int) -> str:
    if size < 1e8:
        return f"{size:,} bytes"
    return f"{size:,} bytes ({size / 1e9:,.1f} GB)"


@app.command()
def plan(
    path: ConfigArgument,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=2**62, help="A table's size, instead of its files'. Repeat for each table."
        ),
    ] = None,
    gpu_gb: Annotated[
        float,
        typer.Option(min=0, max=1e6, help="A GPU's free memory, which decides where indexes go."),
    ] = 80,
) -> None:
    """Predict the memory that the tables take, on the host and on each GPU."""
    from hotrow.pipelines.config import plan_config

    plans = plan_config(path, int(gpu_gb * 1e9), rows)
    on_gpus = Counter[int]()
    for table in plans:
        config, host, cache = table.config, table.host, table.cache
        on_gpus.update(table.gpu_bytes)
        held = f"{cache.capacity:,} rows"
        if config.cache.processes > 1:
            held += f" in each of {config.cache.processes} processes"
        if cache.warm_rows:
            held += f", and {cache.warm_rows:,} warm rows for its peers too"
        print(_title(config))
        print(f"  host: {_format_bytes(host.bytes)}; {host.rows:,} rows, {host.spare_rows:,} spare")
        print(
            f"  a GPU: {_format_bytes(max(table.gpu_bytes.values()))}; {held}; "
            f"index on the {'host' if cache.index_on_host else 'GPU'}"
        )
    print(f"host in all: {_format_bytes(sum(table.host.bytes for table in plans))}")
    for gpu, size in sorted(on_gpus.items()):
        print(f"GPU {gpu} in all: {_format_bytes(size)}")


@app.command()
def fetch(path: ConfigArgument) -> None:
    """Download the tables that are at URLs, for a program that has only the plugin."""
    from hotrow.pipelines.config import fetch_tables

    for table in fetch_tables(path):
        print(f"{_title(table)}: {table.folder}")


@app.command()
def schema() -> None:
    """Print the configuration's JSON Schema."""
    import json

    from hotrow.hps_config.config import HpsConfig

    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(draft | HpsConfig.model_json_schema(), indent=2))
