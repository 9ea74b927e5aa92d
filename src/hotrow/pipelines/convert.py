"""The stages of `hotrow convert`: write the bundle, load it, and compare it with its source."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.bundle.file_names import TABLES
from hotrow.bundle.narrow_rows import as_storage
from hotrow.common.atomic import check_outside
from hotrow.common.errors import HotrowError
from hotrow.common.isolation import report_stage, run_isolated
from hotrow.common.progress import progress
from hotrow.hps_config.config import Storage

if TYPE_CHECKING:
    from hotrow.graph_surgery.convert import Conversion
    from hotrow.graph_surgery.importers.live import Exported
    from hotrow.serving.verify.comparison import Agreement


@dataclass(frozen=True)
class ConvertOptions:
    """These mirror the command's options."""

    min_rows: int = 1000
    fuse: bool = True
    cache_fraction: float | None = None
    max_batch: int | None = None
    tables: Mapping[str, Path] = field(default_factory=dict)
    tables_from: Path | None = None
    hps_config: Path | None = None
    independent_rows: bool | None = None
    table_copies: bool = True
    shared: Sequence[str] = ()
    items: Path | None = None
    item_key: str | None = None
    data: Path | None = None
    checkpoint: Path | None = None
    storage: Mapping[str, Storage] = field(default_factory=dict)
    """By a part of a table's name. The name "" stands for all other tables."""


def stub_names(options: ConvertOptions) -> list[str]:
    """Parts of the names of the tables for which a PyTorch model needs no values."""
    reused = Bundle.open(options.tables_from).manifest.tables if options.tables_from else []
    return [*options.tables, *(table.name for table in reused)]


def parse_storages(values: Sequence[str]) -> dict[str, Storage]:
    """Each value is TYPE or NAME=TYPE."""
    storages = {}
    for value in values:
        name, _, storage = value.rpartition("=")
        if name in storages:
            raise HotrowError(f"--storage: found two types for {name or 'all tables'}")
        storages[name] = as_storage(storage, "--storage")
    return storages


@dataclass(frozen=True)
class ConvertReport:
    conversion: "Conversion"
    agreement: "Agreement | None" = None
    """How closely the bundle matched its source. A dry run has none."""
    copied_tables: Mapping[str, str] = field(default_factory=dict)
    """For each table that updates cannot fully reach, what in the graph holds a copy of it."""

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        conversion = self.conversion
        for table in conversion.moved:
            notes = "".join(f"; {note}" for note in conversion.notes[table.name])
            yield (f"moved {table.name}: {table.rows:,} rows x {table.width}{notes}")
        for name, reason in conversion.left.items():
            yield (f"left {name}: {reason}")
        for name, holder in self.copied_tables.items():
            yield (
                f"table {name} cannot be updated, because the graph has a copy of it in {holder}; "
                "--no-table-copies replaces a plain or transposed copy with a lookup"
            )
        if conversion.pooled:
            yield (f"pooled {conversion.pooled} lookup(s) with their sum or mean")
        if conversion.fused_interactions:
            yield (f"fused {conversion.fused_interactions} dot interaction(s) with their lookups")
        if conversion.merged:
            yield (f"merged {conversion.merged} lookups into fewer kernel launches")
        if conversion.catalogue:
            yield (conversion.catalogue)
        if conversion.sharing:
            yield (conversion.sharing)
        if conversion.hashing:
            yield conversion.hashing
        if conversion.why_unbatched:
            yield (f"each request runs alone and whole, because {conversion.why_unbatched}")
        if self.agreement:
            yield (str(self.agreement))


@contextlib.contextmanager
def calling_it(name: object, path: Path) -> Iterator[None]:
    """Let errors name the user's model, and not the temporary file that it was exported to."""
    try:
        yield
    except HotrowError as error:
        raise HotrowError(str(error).replace(str(path), str(name))) from None


def _convert_and_check(
    model: Path,
    draft: Path | None,
    named_after: Path,
    options: ConvertOptions,
    live: "Exported | None",
) -> ConvertReport:
    from hotrow.graph_surgery.analysis.table_copies import tables_copied_into_graph
    from hotrow.graph_surgery.convert import convert, model_name_for
    from hotrow.graph_surgery.importers.source import as_onnx, is_torch_program
    from hotrow.plugin.updates.live_model import LiveModel
    from hotrow.serving.verify.conversion import compare_with_source, read_sample

    sample = read_sample(options.data) if options.data else None
    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch, contextlib.ExitStack() as stack:
        unfused_graph = Path(scratch, "unfused.onnx")
        report_stage("converting the model")
        exported, old = model, Bundle.open(options.tables_from) if options.tables_from else None
        if is_torch_program(model):
            stubs = stub_names(options)
            exported = stack.enter_context(as_onnx(model, options.checkpoint, stubs))
            stack.enter_context(calling_it(model, exported))
        elif options.checkpoint:
            raise HotrowError(f"--checkpoint goes with a PyTorch model, and {model} is none")
        conversion = convert(
            exported,
            draft,
            name=model_name_for(named_after),
            min_rows=options.min_rows,
            fuse=options.fuse,
            cache_fraction=options.cache_fraction,
            max_batch=options.max_batch,
            tables=options.tables,
            hps_config=options.hps_config,
            independent_rows=options.independent_rows,
            table_copies=options.table_copies,
            shared=options.shared,
            items=options.items,
            item_key=options.item_key,
            storage=options.storage,
            exported_tables=live.tables if live else None,
            unfused_graph=unfused_graph,
            tables_from=old,
        )
        # These functions hold the source model, which must not travel back with the report.
        source_rows, conversion = conversion.source_rows, replace(conversion, source_rows={})
        stack.close()
        if draft is None:
            return ConvertReport(conversion)
        inputs = options.data or "made-up inputs (give real ones with --data)"
        report_stage(f"running the model and its bundle on {inputs}")
        bundle = Bundle.open(draft)
        stand_in = unfused_graph if unfused_graph.exists() else None
        agreement = compare_with_source(
            bundle,
            model,
            sample,
            stand_in,
            checkpoint=options.checkpoint,
            live=live,
            source_rows=source_rows,
        )
    if old:  # This comes last, so that few updates can arrive between it and the bundle's load.
        LiveModel(old).copy_logs({name: draft / TABLES / name for name in conversion.linked})
    return ConvertReport(conversion, agreement, tables_copied_into_graph(bundle))


def convert_into(
    model: Path,
    draft: Path | None,
    named_after: Path,
    options: ConvertOptions,
    live: "Exported | None" = None,
) -> ConvertReport:
    """Write a checked bundle into the empty folder `draft`, or with None only plan one.

    The work happens in a child process, because TensorFlow and ONNX Runtime abort on some models.
    """
    work = functools.partial(_convert_and_check, model, draft, named_after, options, live)
    with progress("convert"):
        return run_isolated(work, model)


def _writing(
    out: Path, model: Path | None, options: ConvertOptions, discard_updates: bool
) -> contextlib.AbstractContextManager[Path]:
    """Refuse an `out` that would replace one of the conversion's own inputs."""
    if model:
        check_outside(out, model)
    inputs = [model, options.checkpoint, options.hps_config, options.items, options.data]
    kept = [
        path
        for path in (*inputs, options.tables_from, *options.tables.values())
        if path is not None
    ]
    return writing_bundle(out, kept, discard_updates=discard_updates)


def convert_model(
    model: Path, out: Path, options: ConvertOptions, *, discard_updates: bool = False
) -> ConvertReport:
    """Replace `out` with the model's bundle, but only once the bundle has passed its check."""
    with _writing(out, model, options, discard_updates) as draft:
        return convert_into(model, draft, out, options)


def convert_live_model(
    export: Callable[[Path], "Exported"],
    out: Path | None,
    options: ConvertOptions,
    *,
    discard_updates: bool,
) -> ConvertReport:
    """`export` writes the caller's model into a folder. Without `out`, this is a dry run."""
    writing = _writing(out, None, options, discard_updates) if out else contextlib.nullcontext()
    with writing as draft, tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        with progress("export"):
            live = export(Path(scratch))
        with calling_it(live.subject, live.path):
            options = replace(options, checkpoint=None)  # The export has read it.
            report = convert_into(live.path, draft, out or Path(live.subject), options, live)
    agreement = report.agreement and replace(report.agreement, reference=live.subject)
    return replace(report, agreement=agreement)
