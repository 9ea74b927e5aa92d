"""Finds the live updates that a model would stop serving if another version replaced it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.bundle.integrity import table_identity
from hotrow.bundle.releases import read_releases, releases_folder
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.table_configs import read_table_configs
from hotrow.plugin.updates.log import TableLog
from hotrow.serving.triton.repository.deployment import Deployment


@dataclass(frozen=True)
class DroppedUpdates:
    part: str
    """The name of a table, or "weights"."""
    folder: Path
    is_regression: bool = False
    """Whether the new version has the same files, and so would go back to older values."""

    def __str__(self) -> str:
        return f"{self.part}: its live updates are no longer served, and stay in {self.folder}"


def table_configs(deployment: Deployment) -> list[_native.TableConfig]:
    """The tables that the deployment's own files name, whether or not it serves frozen ones."""
    path = deployment.source / CONFIG if deployment.bundle else deployment.source
    return read_table_configs(path, deployment.model.model)


def _includes(new: TableLog, old: TableLog) -> bool:
    """Copies of one log share a lineage even after they diverge, so a record is compared too."""
    if new.lineage != old.lineage or new.version < old.version:
        return False
    last = old.records[-1]
    same = next((record for record in new.records if record.version == last.version), None)
    if same is None or "compaction" in (new.note(same)["source"], old.note(last)["source"]):
        return True
    return same.header == last.header


def _dropped(
    table: _native.TableConfig, successors: Sequence[Path], follows_kafka: bool
) -> DroppedUpdates | None:
    folder = Path(table.folder).resolve()
    if folder in successors:
        return None
    try:
        log = TableLog(folder, table.width)
    except HotrowError:  # Loading another bundle must remain a way out of a damaged log.
        return DroppedUpdates(table.name, folder)
    if not log.version:
        return None
    # Exporters rename tables, so the same table is recognised by its content.
    same = [each for each in successors if table_identity(each, table.width) == log.table_identity]
    if any(_includes(TableLog(each, table.width), log) for each in same):
        return None
    # The same files read a topic from the same offsets, so they catch up by themselves.
    catches_up = follows_kafka and bool(log.offsets())
    return DroppedUpdates(table.name, folder, bool(same) and not catches_up)


def _dropped_weights(old: Bundle | None, new: Bundle | None) -> list[DroppedUpdates]:
    """Any other bundle is loaded for the sake of its own weights, but a stale copy is not."""
    if not old or not new or old.manifest.id != new.manifest.id:
        return []
    try:
        served, offered = (read_releases(each.folder) for each in (old, new))
    except HotrowError:  # As with a log, another bundle is the way out.
        return []
    if served.latest.weights in ("", *(release.weights for release in offered.releases)):
        return []
    return [DroppedUpdates("weights", releases_folder(old.folder), is_regression=True)]


def dropped_updates(
    old: Deployment, served: Sequence[_native.TableConfig], new: Deployment
) -> list[DroppedUpdates]:
    """`served` are the tables that `old` reads, which are another version's if they are frozen."""
    tables, dropped = table_configs(new), _dropped_weights(old.bundle, new.bundle)
    if new.frozen_tables:
        return dropped
    follows_kafka = new.config.update_source.type == "kafka_message_queue"
    for table in served:
        successors = [Path(each.folder).resolve() for each in tables if each.width == table.width]
        if found := _dropped(table, successors, follows_kafka):
            dropped.append(found)
    return dropped


def check_no_regression(dropped: Sequence[DroppedUpdates], new: Deployment) -> None:
    if behind := [each for each in dropped if each.is_regression]:
        raise HotrowError(
            f"{new.source} repeats files that are being served, but lacks the live updates of "
            f"{', '.join(each.part for each in behind)} (see {behind[0].folder}). Nothing was "
            "changed. Release new weights with `hotrow update --weights`, convert a new graph with "
            "--tables-from, or pass --freeze-sparse to keep the served tables; --discard-updates "
            "loads it as it is"
        )
