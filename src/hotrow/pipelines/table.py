"""The stages of the `hotrow table` commands."""

from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import MANIFEST
from hotrow.bundle.narrow_rows import as_storage
from hotrow.bundle.table_files import writing_table
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.interchange import export_file, import_file
from hotrow.plugin.updates.difference import Difference
from hotrow.plugin.updates.stored_table import StoredTable


def _check_apart(out: Path, *inputs: Path) -> None:
    """Fail if the output is inside an input, or an input is inside the output."""
    written = out.resolve()
    for path in inputs:
        read = path.resolve()
        if written.is_relative_to(read) or read.is_relative_to(written):
            raise HotrowError(f"--out {out} must be apart from {path}, and not in it or around it")


def table_folders(folder: Path) -> list[Path]:
    """The folders of a bundle's tables, or just `folder` if it is not a bundle."""
    if not (folder / MANIFEST).exists():
        return [folder]
    bundle = Bundle.open(folder)
    return [bundle.table_folder(table_id) for table_id in range(len(bundle.manifest.tables))]


def compare_tables(old: Path, new: Path, out: Path | None) -> Difference:
    """Also writes the difference to `out` as a delta, if that is given."""
    if out:
        _check_apart(out, old, new)
    difference = Difference.between(StoredTable.open(old), StoredTable.open(new))
    if out:
        difference.write(out)
    return difference


def import_table(
    file: Path, out: Path, name: str | None, keys: str | None, storage: str, discard_updates: bool
) -> StoredTable:
    _check_apart(out, file)
    with writing_table(out, discard_updates) as draft:
        import_file(file, draft, name, keys, storage=as_storage(storage, "--storage"))
    return StoredTable.open(out)


def export_table_to_file(folder: Path, out: Path) -> StoredTable:
    _check_apart(out, folder)
    table = StoredTable.open(folder)
    export_file(table, out)
    return table
