"""A release through Kafka. The sender's bundle takes it from the topic, as every replica does."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CALIBRATION, CONFIG, TRAINING
from hotrow.bundle.releases import real_folder
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig
from hotrow.hps_config.stores import UpdateSource
from hotrow.pipelines import release as local
from hotrow.pipelines.release import Changes, ReleaseOptions, Show
from hotrow.pipelines.store import write_sent_weights
from hotrow.plugin.stores.release_messages import Bytes, SentRelease
from hotrow.plugin.stores.release_topic import ReleaseTopic
from hotrow.plugin.updates.live_model import LiveModel
from hotrow.plugin.updates.rollback import delta_back_to
from hotrow.plugin.updates.writer import as_bytes


def kafka_source(config: Path) -> UpdateSource:
    source = HpsConfig.read(config).update_source
    if source.type != "kafka_message_queue":
        raise HotrowError(f"--kafka needs a Kafka update_source in {config}")
    return source


def why_it_cannot_send(folder: Path) -> str:
    """Why the bundle could not take its own releases, or "" if it can."""
    model = LiveModel(Bundle.open(folder))
    written = [real_folder(folder), *(t.log.folder for t in model.tables.values())]
    if not all(os.access(each, os.W_OK) for each in written):
        return f"{folder} cannot be written"
    return "" if model.has_own_tables() else f"{folder} has a link in place of a table"


def _weights_of(bundle: Bundle) -> tuple[dict[str, Bytes], dict[str, Bytes]]:
    """The values of its weights, and the files that go with them. An engine is not among those."""
    from hotrow.graph_surgery.new_weights import dense_weights
    from hotrow.training.trained_bundle import dense_training_state

    files = {TRAINING: dense_training_state(bundle)}
    if (calibration := bundle.weights_folder / CALIBRATION).exists():
        files[CALIBRATION] = calibration.read_bytes()
    return (
        {name: as_bytes(values) for name, values in dense_weights(bundle).items()},
        {name: as_bytes(data) for name, data in files.items() if data},
    )


def _send(
    folder: Path, prepare: Callable[[LiveModel], SentRelease | None], timeout: float, show: Show
) -> int | None:
    bundle = Bundle.open(folder)
    source = kafka_source(bundle.folder / CONFIG)
    if obstacle := why_it_cannot_send(folder):
        raise HotrowError(f"{obstacle}, so it cannot keep the releases that it sends; use a copy")
    model = LiveModel(bundle, timeout)

    def checked() -> SentRelease | None:
        if release := prepare(model):
            model.check_servers_take(len(release.deltas), release.weights is not None)
        return release

    tables = [table.config for table in model.tables.values()]
    topic = ReleaseTopic(source, bundle, tables, write_sent_weights, timeout)
    with contextlib.closing(topic):
        if (sent := topic.send(checked)) is None:
            return None
    number, messages = sent
    show(f"sent version {number} in {messages:,} message{'s' * (messages > 1)} to {source.brokers}")
    version = next((each for each in model.history() if each.number == number), model.latest())
    local.announce(model, version, None, show)
    return number


def release(
    folder: Path, gather: Callable[[Bundle], Changes], options: ReleaseOptions, show: Show
) -> int | None:
    """Send what `gather` returns as one version. Returns its number, or None for a dry run."""
    options = replace(options, engine=False)

    def prepare(model: LiveModel) -> SentRelease | None:
        with local.prepared(model, folder, gather, options, show) as (changes, new):
            if options.dry_run:
                show("released nothing (--dry-run)")
                return None
            latest = model.latest().number
            if changes.weights and not new.draft and not changes.deltas:
                show(f"version {latest} has these weights already")
                return None
            logged = model.as_logged(changes.deltas, new.draft is not None)
            local.check_bases(model, changes, options.force)
            if changes.weights:
                show(f"weights: {changes.weights.changed:,} parameters changed")
            return SentRelease(
                latest + 1,
                ", ".join(changes.sources),
                logged,
                {name: base.result for name, base in changes.bases.items()},
                *(_weights_of(new) if new.draft else (None, {})),
            )

    number = _send(folder, prepare, options.timeout, show)
    if number is None and not options.dry_run:
        return LiveModel(Bundle.open(folder)).latest().number
    return number


def roll_back(folder: Path, number: int, options: ReleaseOptions, show: Show) -> int | None:
    """The earlier rows and weights are sent, since a replica may no longer have them."""

    def prepare(model: LiveModel) -> SentRelease:
        bundle, latest = Bundle.open(folder), model.latest()
        local.check_rollback(bundle, model, number, options.force)
        wanted, changed = model.way_back(number)
        deltas, snapshots = {}, {}
        for name in changed:
            table, at = model.tables[name], wanted.tables[name]
            deltas[name] = delta_back_to(at, table.log, table.config.keys_are_32_bit)
            snapshots[name] = table.log.snapshot(at)
        earlier = replace(bundle, weights=wanted.weights)
        weights = _weights_of(earlier) if wanted.weights != latest.weights else (None, {})
        return SentRelease(latest.number + 1, f"rollback to {number}", deltas, snapshots, *weights)

    return _send(folder, prepare, options.timeout, show)
