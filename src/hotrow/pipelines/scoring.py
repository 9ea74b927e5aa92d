"""The stages of `hotrow score`: open a bundle or servers, and stream a file through the model."""

import contextlib
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.client.served import ServedModel
from hotrow.client.transports.base import Endpoint
from hotrow.features.encoding.encoder import Encoding, encoding_of
from hotrow.features.readers.log import Log
from hotrow.pipelines.loading import load
from hotrow.serving.runtimes.base import Precision, RuntimeName
from hotrow.serving.scoring.job import Scored, score_file
from hotrow.serving.scoring.requests import predicting_rows
from hotrow.serving.scoring.servers import Servers
from hotrow.serving.scoring.summary import summarise
from hotrow.serving.scoring.table_versions import TableVersions
from hotrow.text.description import Description
from hotrow.text.files import TextColumns

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class ScoreOptions:
    """These mirror the command's options."""

    keep: Sequence[str] | None = None
    skip_bad_rows: bool = False
    allow_updates: bool = False


@dataclass(frozen=True)
class ScoreReport:
    scored: Scored
    timing: list[str]
    """Lines that say where the time went."""


def keep_freed_memory() -> None:
    """By default, glibc returns each block's arrays to the system, and faults them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def score_with_bundle(
    source: Path | Log,
    out: Path,
    folder: Path,
    options: ScoreOptions,
    *,
    runtime: RuntimeName = "auto",
    precision: Precision | None = None,
    trust_engine: bool = False,
    trust_stores: bool = False,
) -> ScoreReport:
    bundle = Bundle.open(folder)
    # The versions are read first, so that an update during the load counts as a change.
    versions = None if options.allow_updates else TableVersions([bundle])
    model = load(
        folder, runtime, precision=precision, trust_engine=trust_engine, trust_stores=trust_stores
    )
    text = Description.of(bundle.folder)
    scored = score_file(
        source,
        out,
        predicting_rows(model, bundle.manifest),
        TextColumns(text.input_names) if text else encoding_of(bundle),
        keep=options.keep,
        skip_bad_rows=options.skip_bad_rows,
        model_id=repr((bundle.id_with_weights, model.name, model.precision)),
        table_versions=versions,
        allow_updates=options.allow_updates,
    )
    return ScoreReport(scored, summarise(scored, None, None))


def _reader_for(served: ServedModel) -> Encoding | TextColumns | None:
    inputs = served.signature.inputs
    if all(spec.dtype == "string" for spec in inputs):
        return TextColumns([spec.name for spec in inputs])
    if served.features:
        return Encoding.parse(served.features, "the served model's features")
    return None


def score_on_servers(
    source: Path | Log,
    out: Path,
    endpoints: Sequence[Endpoint],
    options: ScoreOptions,
    *,
    model: str | None = None,
    concurrency: int = 8,
    timeout: float = 60.0,
) -> ScoreReport:
    servers = Servers(endpoints, model, concurrency, timeout, options.allow_updates)
    with contextlib.closing(servers):
        scored = score_file(
            source,
            out,
            servers.predict,
            _reader_for(servers.served),
            keep=options.keep,
            skip_bad_rows=options.skip_bad_rows,
            model_id=servers.model_id,
            table_versions=None if options.allow_updates else servers.table_versions(),
            allow_updates=options.allow_updates,
            in_flight=1 + 2 * len(endpoints),
        )
        return ScoreReport(scored, summarise(scored, servers.traffic(), servers.served))
