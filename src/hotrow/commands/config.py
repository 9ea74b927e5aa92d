"""`hotrow config`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from hotrow.common.errors import HotrowError

app = typer.Typer(help="Work with HPS configurations.", no_args_is_help=True, rich_markup_mode=None)
ConfigArgument = Annotated[Path, typer.Argument(metavar="HPS.json")]


@app.command()
def check(
    path: ConfigArgument,
    tables: Annotated[bool, typer.Option(help="Check the tables' files too.")] = True,
) -> None:
    """Validate a configuration, without connecting to anything."""
    from hotrow.bundle.table_files import KEY_FILE, count_rows
    from hotrow.hps_config.config import read_config
    from hotrow.plugin.updates.log import TableLog

    config = read_config(path)
    for model in config.models:
        for table_id, width in enumerate(model.embedding_vecsize_per_table):
            size, folder = f"width {width}", model.table_folder(table_id, path)
            is_elsewhere = not (folder / KEY_FILE).exists()
            if is_elsewhere and (url := model.table_url(table_id)):
                size += f", to be downloaded from {url}"
            elif tables and is_elsewhere and config.is_tiered(model):
                size += f", to be read in place from the database, as {folder} has no files"
            elif tables:
                size = f"{count_rows(folder, width):,} rows x {width}"
                if version := TableLog(folder, width).version:
                    size += f", updated to version {version}"
            print(f"{model.model}, table {table_id} ({model.table_name(table_id)}): {size}")
    print(f"{path} is valid")


def _describe(size: int) -> str:
    return f"{size:,} bytes" + (f" ({size / 1e9:,.1f} GB)" if size >= 1e8 else "")


@app.command()
def plan(
    path: ConfigArgument,
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, max=2**62, help="Once for each table, in place of its files."),
    ] = None,
    gpu_gb: Annotated[
        float, typer.Option(min=0, max=1e6, help="A GPU's free memory, for index_placement auto.")
    ] = 80,
) -> None:
    """Predict the memory that the tables take, on the host and on each GPU."""
    from hotrow.hps_config.config import read_config
    from hotrow.plugin.lookup.memory_plan import plan_memory

    tables = sum(len(model.sparse_files) for model in read_config(path).models)
    if rows and len(rows) != tables:
        raise HotrowError(f"found --rows {len(rows)} times, expected {tables}, once for each table")
    plans, on_gpus = plan_memory(path, int(gpu_gb * 1e9), rows), Counter[int]()
    for table in plans:
        config, host, cache = table.config, table.host, table.cache
        on_gpus.update(table.gpu_bytes)
        held = f"{cache.capacity:,} rows"
        if config.cache.processes > 1:
            held += f" in each of {config.cache.processes} processes"
        if cache.warm_rows:
            held += f", and {cache.warm_rows:,} warm rows for its peers too"
        print(f"{config.model}, table {config.table_id} ({config.name})")
        print(f"  host: {_describe(host.bytes)}; {host.rows:,} rows, {host.spare_rows:,} spare")
        print(
            f"  a GPU: {_describe(max(table.gpu_bytes.values()))}; {held}; "
            f"index on the {'host' if cache.index_on_host else 'GPU'}"
        )
    print(f"host in all: {_describe(sum(table.host.bytes for table in plans))}")
    for gpu, size in sorted(on_gpus.items()):
        print(f"GPU {gpu} in all: {_describe(size)}")


@app.command()
def fetch(path: ConfigArgument) -> None:
    """Download the tables that are at URLs, for a program that has only the plugin."""
    from hotrow.plugin import _native
    from hotrow.plugin.stores.download import download_tables

    tables = _native.read_config(str(path))
    download_tables(tables)
    for table in tables:
        print(f"{table.model}, table {table.table_id} ({table.name}): {table.folder}")


@app.command()
def schema() -> None:
    """Print the configuration's JSON Schema."""
    import json

    from hotrow.hps_config.config import HpsConfig

    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(draft | HpsConfig.model_json_schema(), indent=2))
