"""The stages of a release: gather its parts, check them, measure their effect, and commit them."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.delta import Delta, DeltaBase, is_delta, read_delta, read_delta_base
from hotrow.bundle.file_names import CALIBRATION, GRAPH, MANIFEST, TRAINING
from hotrow.bundle.items import ITEM_TABLE
from hotrow.bundle.releases import read_releases
from hotrow.common.errors import HotrowError, warn
from hotrow.plugin.updates.live import LiveTable, check_base
from hotrow.plugin.updates.live_model import LiveModel, Version

if TYPE_CHECKING:
    from hotrow.features.readers.log import Log
    from hotrow.graph_surgery.new_weights import NewWeights
    from hotrow.serving.verify.quality import Sample
    from hotrow.serving.verify.released_rows import ReleasedRows

Show = Callable[[str], None]
"""Receives each line of the report as soon as it is known."""


@dataclass
class Changes:
    """All that one version changes."""

    deltas: dict[str, Delta] = field(default_factory=dict)
    bases: dict[str, DeltaBase] = field(default_factory=dict)
    weights: "NewWeights | None" = None
    files: dict[str, bytes] = field(default_factory=dict)
    """Further files that go with the weights, by their names."""
    sources: list[str] = field(default_factory=list)
    """Where the parts came from, for the history."""

    def add_delta(self, table: str, delta: Delta) -> None:
        if table in self.deltas:
            raise HotrowError(f"found two deltas for the table {table}, expected one")
        self.deltas[table] = delta

    def add_folder(self, bundle: Bundle, folder: Path, table: str | None) -> None:
        """The folder is one table's delta, or holds one for each of several, named after it."""
        widths = {each.name: each.width for each in bundle.manifest.tables}
        for name, delta in _delta_folders(bundle, folder, table).items():
            self.add_delta(name, read_delta(delta, widths[name]))
            if base := read_delta_base(delta):
                self.bases[name] = base
        self.sources.append(str(folder))

    # The other parts import their readers when they are needed, so that a delta alone is quick.
    def add_items(self, bundle: Bundle, catalogue: "Log") -> None:
        from hotrow.pipelines.release_items import delta_of_file

        self.add_delta(ITEM_TABLE, delta_of_file(bundle, catalogue))
        self.sources.append(str(catalogue.path))

    def add_model(
        self, bundle: Bundle, model: Path, checkpoint: Path | None, hps_config: Path | None
    ) -> None:
        from hotrow.pipelines.release_weights import check_takes_weights, weights_from_path
        from hotrow.training.trained_bundle import dense_training_state

        check_takes_weights(bundle)
        self.weights = weights_from_path(bundle, model, checkpoint, hps_config)
        if (model / MANIFEST).is_file() and (state := dense_training_state(Bundle.open(model))):
            self.files[TRAINING] = state
        self.sources.append(str(model))


@dataclass(frozen=True)
class ReleaseOptions:
    """These mirror the command's options."""

    data: Callable[[Bundle], "Sample"] | None = None
    max_change: float | None = None
    max_mean_change: float | None = None
    engine: bool = True
    dry_run: bool = False
    force: bool = False
    timeout: float = 30

    def __post_init__(self) -> None:
        bounds = {"--max-change": self.max_change, "--max-mean-change": self.max_mean_change}
        for option, bound in bounds.items():
            if bound is not None and not bound >= 0:
                raise HotrowError(f"{option}: found {bound}, expected a number of at least 0")
            if bound is not None and not self.data:
                raise HotrowError(f"{option} needs --data, the rows on which to measure it")


def table_named(bundle: Bundle, name: str | None) -> str:
    names = [table.name for table in bundle.manifest.tables]
    if name is None and len(names) == 1:
        return names[0]
    if name is not None and (bare := name.removeprefix(f"{bundle.manifest.model}.")) in names:
        return bare
    if name is None:
        raise HotrowError(
            f"there are several tables; pass --table with one of {', '.join(names)}, or give "
            "each its own delta"
        )
    raise HotrowError(f"{bundle.folder} has no table {name}, only {', '.join(names)}")


def _delta_folders(bundle: Bundle, folder: Path, table: str | None) -> dict[str, Path]:
    names = [each.name for each in bundle.manifest.tables]
    if not folder.is_dir():
        raise HotrowError(f"{folder} is not a delta, which is a folder")
    entries = sorted(folder.iterdir())
    inner = {each.name: each for each in entries if each.is_dir() and each.name[0] != "."}
    if is_delta(folder) and (both := inner.keys() & names):
        raise HotrowError(f"{folder} is a delta, but holds another in {min(both)}; move one away")
    if is_delta(folder) or not inner:
        return {table_named(bundle, table): folder}
    if table is not None:
        raise HotrowError(f"{folder} has a subfolder for each table, so leave out --table")
    if unknown := [name for name in inner if name not in names]:
        raise HotrowError(
            f"{inner[unknown[0]]}: {bundle.folder} has no table {unknown[0]}, only "
            f"{', '.join(names)}. Nothing was changed"
        )
    return inner


def check_graph_has_no_copy(bundle: Bundle, tables: list[str]) -> None:
    """A table and its copy in the graph must agree, so neither may change."""
    # The items' rows never came from the graph, so a match would be by chance.
    if not (tables := [name for name in tables if name != ITEM_TABLE]):
        return
    # Importing ONNX takes a while, and tables outside bundles do not need it.
    from hotrow.graph_surgery.analysis.table_copies import tables_copied_into_graph

    for table, holder in tables_copied_into_graph(bundle).items():
        if table in tables:
            raise HotrowError(
                f"table {table} cannot be updated, because the graph has a copy of its rows that "
                f"would stay as it is: {holder}. Nothing was changed. Convert the retrained model "
                "and load it, or convert this one again with --no-table-copies"
            )


def check_bases(model: LiveModel, changes: Changes, force: bool) -> None:
    if force:
        return
    for name, base in changes.bases.items():
        log = model.tables[name].log
        check_base(base, log.snapshot(), str(log.folder))


def _warn_of_unreleased_rows(weights: "NewWeights", rows: "ReleasedRows") -> None:
    """Weights with rows that they were not trained with give the scores of neither model."""
    for table, (keys, values) in weights.row_samples.items():
        is_stub = not values.any()
        if not is_stub and (share := rows.share_differing(table, keys, values)):
            warn(
                f"about {max(share, 0.01):.0%} of the model's rows of {table} differ from those "
                "that will be served. Only its dense weights are released; give the rows as a delta"
            )


def _is_calibrated(bundle: Bundle) -> bool:
    return (bundle.weights_folder / CALIBRATION).exists()


def _examine(
    old: Bundle, new: Bundle, changes: Changes, options: ReleaseOptions, show: Show
) -> None:
    """Measure the scores, and write the files that the new weights need beside them."""
    from hotrow.pipelines.release_weights import rebuild_engine, recalibrate
    from hotrow.serving.verify.released_rows import ReleasedRows
    from hotrow.serving.verify.score_change import measure_change

    rows = ReleasedRows(old, changes.deltas)
    sample = options.data(old) if options.data else None
    if changes.weights:
        _warn_of_unreleased_rows(changes.weights, rows)
    if sample:
        change = measure_change(old, new, rows, sample)
        show(str(change))
        change.check(options.max_change, options.max_mean_change)
    if not new.draft:
        return
    if _is_calibrated(old):
        if sample is None:
            raise HotrowError(
                f"{old.folder} is calibrated for fp8, so new weights need --data, on which to "
                f"calibrate them. Nothing was changed. If fp8 is not in use, delete {CALIBRATION}"
            )
        show(str(recalibrate(old, new, sample.inputs, rows.after)))
    if options.engine and not options.dry_run and (record := rebuild_engine(old, new)):
        show(f"built an engine in {record.precision} for {record.target}")


def _describe(version: Version, changes: Changes | None) -> list[str]:
    lines = [
        f"{name}: logged version {version.tables[name]} ({upserts:,} upserted, {deletes:,} deleted)"
        for name, (upserts, deletes) in version.changes.items()
    ]
    if changes and changes.weights:
        lines.append(f"weights: {changes.weights.changed:,} parameters changed")
    if len(lines) != 1 or [version.tables[name] for name in version.changes] != [version.number]:
        lines.append(f"released version {version.number} of the model")
    return lines


def show_until_served(wait: Callable[[], bool], show: Show) -> None:
    logged_at = time.monotonic()
    if wait():
        show(f"served after {time.monotonic() - logged_at:.2f} s")
    else:
        show("no server on this machine has it loaded; the next to load it will serve this")


def announce(model: LiveModel, version: Version, changes: Changes | None, show: Show) -> int:
    show("\n".join(_describe(version, changes)))
    show_until_served(lambda: model.wait_until_served(version), show)
    return version.number


@contextmanager
def prepared(
    model: LiveModel,
    folder: Path,
    gather: Callable[[Bundle], Changes],
    options: ReleaseOptions,
    show: Show,
) -> Iterator[tuple[Changes, Bundle]]:
    """Yield the examined changes, and the bundle with a draft of its weights if they change."""
    old = new = Bundle.open(folder)
    changes = gather(old)
    tables = [table.name for table in old.manifest.tables]
    check_graph_has_no_copy(old, tables if changes.weights else list(changes.deltas))
    with tempfile.TemporaryDirectory(prefix="hotrow-") as scratch:
        if changes.weights and changes.weights.changed:
            for name, data in {GRAPH: changes.weights.graph, **changes.files}.items():
                Path(scratch, name).write_bytes(data)
            new = old.with_draft(Path(scratch))
        if changes.weights or options.data or options.dry_run:
            # The commit checks the deltas too. Here it spares a long build, and serves a dry run.
            if changes.deltas:
                model.as_logged(changes.deltas, changes.weights is not None)
            check_bases(model, changes, options.force)
            _examine(old, new, changes, options, show)
        yield changes, new


def _warn_if_replicas_miss_it(folder: Path) -> None:
    if read_releases(folder).latest.kafka.number:
        warn(
            f"{folder} has had releases through Kafka, and replicas with volumes of their own do "
            "not get this one; restart them, and pass --kafka next time"
        )


def release(
    folder: Path, gather: Callable[[Bundle], Changes], options: ReleaseOptions, show: Show
) -> int | None:
    """Make one version of what `gather` returns. Returns its number, or None for a dry run."""
    model = LiveModel(Bundle.open(folder), options.timeout)
    # This is read before the bundle's weights are, so that a release in between is noticed.
    expected = model.latest()
    with prepared(model, folder, gather, options, show) as (changes, new):
        if options.dry_run:
            show("released nothing (--dry-run)")
            return None
        if changes.weights and not new.draft and not changes.deltas:
            show(f"version {expected.number} has these weights already")
            show_until_served(lambda: model.wait_until_served(expected), show)
            return expected.number
        version = model.release(
            changes.deltas,
            new.draft,
            source=", ".join(changes.sources),
            force=options.force,
            bases=changes.bases,
            expected=expected if changes.weights or options.data else None,
        )
    _warn_if_replicas_miss_it(folder)
    return announce(model, version, changes, show)


def check_rollback(bundle: Bundle, model: LiveModel, number: int, force: bool) -> None:
    """Going back to the files is always allowed, as they agree with any copy in the graph."""
    for wanted in (each for each in model.history() if each.number == number):
        latest = model.latest().tables
        changing = [name for name, at in wanted.tables.items() if at not in (0, latest[name])]
        check_graph_has_no_copy(bundle, changing)
        earlier = replace(bundle, weights=wanted.weights)
        if _is_calibrated(bundle) and not _is_calibrated(earlier) and not force:
            raise HotrowError(
                f"the weights of version {number} have no calibration, so a server in fp8 could "
                "not take them. Nothing was changed; --force rolls back anyway"
            )


def roll_back(folder: Path, number: int, options: ReleaseOptions, show: Show) -> int:
    bundle = Bundle.open(folder)
    model = LiveModel(bundle, options.timeout)
    check_rollback(bundle, model, number, options.force)
    version = model.roll_back(number, options.force)
    _warn_if_replicas_miss_it(folder)
    return announce(model, version, None, show)


def describe_servers(table: LiveTable, which: str = "") -> list[str]:
    return [
        f"served: version {server.version}{which}, room for {server.room:,} keys"
        + (f" (stalled: {server.obstacle})" if server.obstacle else "")
        for server in table.servers()
    ]


def history(folder: Path, keep: int | None = None) -> list[str]:
    """Describe the versions that can be rolled back to. With `keep`, compact the others first."""
    model = LiveModel(Bundle.open(folder))
    if keep is not None:
        model.compact(keep)
    lines, has_several = [], len(model.tables) > 1
    for version in model.history():
        parts = [
            f"{f'{name}: ' if has_several else ''}{upserts:,} upserted, {deletes:,} deleted"
            for name, (upserts, deletes) in version.changes.items()
        ]
        if version.has_new_weights:
            parts.append("new weights")
        details = ", ".join(filter(None, ["; ".join(parts), version.time, version.source]))
        lines.append(f"version {version.number}: {details if version.number else 'the files'}")
    for name, table in model.tables.items():
        lines += describe_servers(table, f" of {name}" if has_several else "")
    return lines
