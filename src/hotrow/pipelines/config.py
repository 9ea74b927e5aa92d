"""Checking a configuration, planning its memory and downloading its tables."""

from collections.abc import Iterator
from pathlib import Path

from hotrow.bundle.table_files import KEY_FILE, count_rows
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import read_config
from hotrow.plugin import _native
from hotrow.plugin.lookup.memory_plan import TablePlan, plan_memory
from hotrow.plugin.stores.download import download_tables
from hotrow.plugin.updates.log import TableLog


def check_config(path: Path, check_files: bool) -> Iterator[tuple[_native.TableConfig, str]]:
    """Validate a configuration, and yield each table with a description of its size."""
    read_config(path)
    for table in _native.read_config(str(path)):
        yield table, _describe_table(table, check_files)


def _describe_table(table: _native.TableConfig, check_files: bool) -> str:
    folder, width = Path(table.folder), f"width {table.width}"
    has_files = (folder / KEY_FILE).exists()
    if table.url and not has_files:
        return f"{width}, to be downloaded from {table.url}"
    if not check_files:
        return width
    if table.is_tiered and not has_files:
        return f"{width}, to be read in place from the database, as {folder} has no files"
    size = f"{count_rows(folder, table.width):,} rows x {table.width}"
    version = TableLog(folder, table.width).version
    return f"{size}, updated to version {version}" if version else size


def plan_config(path: Path, free_gpu_bytes: int, rows: list[int] | None) -> list[TablePlan]:
    tables = sum(len(model.sparse_files) for model in read_config(path).models)
    if rows and len(rows) != tables:
        raise HotrowError(f"--rows is needed once for each of {tables} tables, but got {len(rows)}")
    return plan_memory(path, free_gpu_bytes, rows)


def fetch_tables(path: Path) -> list[_native.TableConfig]:
    tables = _native.read_config(str(path))
    download_tables(tables)
    return tables
