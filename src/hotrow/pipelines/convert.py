"""The stages of `hotrow convert`: write the bundle, load it, and compare it with its source."""

import functools
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.common.atomic import check_outside
from hotrow.common.isolation import report_stage, run_isolated
from hotrow.common.progress import progress

if TYPE_CHECKING:
    from hotrow.graph_surgery.convert import Conversion
    from hotrow.serving.verify.comparison import Agreement


@dataclass(frozen=True)
class ConvertOptions:
    """These mirror the command's options."""

    min_rows: int = 1000
    fuse: bool = True
    cache_fraction: float | None = None
    max_batch: int | None = None
    tables: Mapping[str, Path] = field(default_factory=dict)
    hps_config: Path | None = None
    independent_rows: bool | None = None
    table_copies: bool = True
    data: Path | None = None


@dataclass(frozen=True)
class ConvertReport:
    conversion: "Conversion"
    agreement: "Agreement | None" = None
    """How closely the bundle matched its source. A dry run has none."""
    copied_tables: Mapping[str, str] = field(default_factory=dict)
    """For each table that updates cannot fully reach, what in the graph holds a copy of it."""


def _convert_and_check(
    model: Path, draft: Path | None, named_after: Path, options: ConvertOptions
) -> ConvertReport:
    from hotrow.graph_surgery.analysis.table_copies import tables_copied_into_graph
    from hotrow.graph_surgery.convert import convert, model_name_for
    from hotrow.serving.verify.conversion import compare_with_source, read_sample

    sample = read_sample(options.data) if options.data else None
    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        unfused_graph = Path(scratch, "unfused.onnx")
        report_stage("converting the model")
        conversion = convert(
            model,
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
            unfused_graph=unfused_graph,
        )
        if draft is None:
            return ConvertReport(conversion)
        inputs = options.data or "made-up inputs (give real ones with --data)"
        report_stage(f"running the model and its bundle on {inputs}")
        bundle = Bundle.open(draft)
        stand_in = unfused_graph if unfused_graph.exists() else None
        agreement = compare_with_source(bundle, model, sample, stand_in)
    return ConvertReport(conversion, agreement, tables_copied_into_graph(bundle))


def convert_into(
    model: Path, draft: Path | None, named_after: Path, options: ConvertOptions
) -> ConvertReport:
    """Write a checked bundle into the empty folder `draft`, or with None only plan one.

    The work happens in a child process, because TensorFlow and ONNX Runtime abort on some models.
    """
    work = functools.partial(_convert_and_check, model, draft, named_after, options)
    with progress("convert"):
        return run_isolated(work, model)


def convert_model(
    model: Path, out: Path, options: ConvertOptions, *, discard_updates: bool = False
) -> ConvertReport:
    """Replace `out` with the model's bundle, but only once the bundle has passed its check."""
    check_outside(out, model)
    inputs = [model, *options.tables.values(), options.hps_config, options.data]
    kept = [path for path in inputs if path is not None]
    with writing_bundle(out, kept, discard_updates=discard_updates) as draft:
        return convert_into(model, draft, out, options)
