"""`hotrow score`."""

import contextlib
import ctypes
import functools
from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.log_options import (
    Decimal,
    Join,
    Separator,
    SkipBadRows,
    TextEncoding,
    open_log,
)
from hotrow.commands.options import Runtime, TrustEngine, TrustStores
from hotrow.commands.serve_options import ServedPrecision
from hotrow.common.errors import HotrowError, warn


def _parse_headers(lines: list[str]) -> dict[str, str]:
    if not all(":" in line for line in lines):
        raise HotrowError("--header: expected NAME: VALUE")
    pairs = (line.split(":", 1) for line in lines)
    return {name.strip(): value.strip() for name, value in pairs}


def _keep_freed_memory() -> None:
    """glibc would give each block's arrays back to the system, and fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)


def score(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A log, a folder or glob of them, or an .npz of the inputs."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="OUT.csv")],
    url: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="Score on a server. Repeat it to use several."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Which, if the server has several.")] = None,
    bundle: Annotated[Path | None, typer.Option(help="Score in this process.")] = None,
    runtime: Runtime = "auto",
    precision: ServedPrecision = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Copy it to the output; '' for none. By default, the row ids."
        ),
    ] = None,
    skip_bad_rows: SkipBadRows = False,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: TextEncoding = None,
    join: Join = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=256, help="Requests under way to each server.")
    ] = 8,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=86400, help="Seconds for a request, retries included.")
    ] = 60.0,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Sent with each request.")
    ] = None,
    ca_certificate: Annotated[
        Path | None, typer.Option(metavar="PEM", help="To trust, with https:// or grpcs://.")
    ] = None,
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Score a file: one row out for each row in, in order. Run it again to resume after a kill."""
    if bool(url) == bool(bundle):
        raise HotrowError("expected exactly one of --url HOST:PORT and --bundle BUNDLE")
    if url and (runtime, precision) not in (("auto", None), ("auto", "fp32")):
        raise HotrowError("--runtime and --precision go with --bundle; a server has its own")
    if bundle and (model or header or ca_certificate):
        warn("--model, --header and --ca-certificate have no effect without --url")
    from hotrow.common.metrics import describe_quality
    from hotrow.serving.scoring.draft import bad_rows_path
    from hotrow.serving.scoring.inputs import holds_arrays
    from hotrow.serving.scoring.job import score_file
    from hotrow.serving.scoring.summary import summarise

    if holds_arrays(file) and (join or separator or decimal or encoding or skip_bad_rows):
        warn("the options for reading a log have no effect on an .npz")
    _keep_freed_memory()
    run = functools.partial(
        score_file,
        file if holds_arrays(file) else open_log(file, separator, decimal, encoding, join),
        out,
        keep=keep and list(filter(None, keep)),
        skip_bad_rows=skip_bad_rows,
    )
    if bundle:
        from hotrow.bundle.bundle import Bundle
        from hotrow.pipelines.loading import load
        from hotrow.plugin.updates.log import TableLog
        from hotrow.serving.scoring.inputs import reading_for

        opened = Bundle.open(bundle)
        loaded = load(
            bundle,
            runtime,
            precision=precision,
            trust_engine=trust_engine,
            trust_stores=trust_stores,
        )
        logs = (
            TableLog(opened.table_folder(i), t.width) for i, t in enumerate(opened.manifest.tables)
        )
        model_id = repr(
            (opened.manifest.id, precision, [(log.lineage, log.version) for log in logs])
        )
        scored = run(loaded.predict, reading_for(opened), model_id=model_id)
        summary = summarise(scored, None, None)
    else:
        from hotrow.client.transports.base import Certificates, Endpoint
        from hotrow.serving.scoring.servers import Servers

        headers, trusted = _parse_headers(header or []), Certificates(ca_certificate)
        urls = [one.strip() for listed in url or [] for one in listed.split(",")]
        endpoints = [Endpoint.parse(one, headers, trusted) for one in urls]
        with contextlib.closing(Servers(endpoints, model, concurrency, timeout)) as servers:
            scored = run(
                servers.predict,
                servers.encoding,
                model_id=servers.model_id,
                in_flight=1 + 2 * len(urls),
            )
            summary = summarise(scored, servers.traffic(), servers.served)
    quality = (
        "" if scored.log_loss is None else f" ({describe_quality(scored.auc, scored.log_loss)})"
    )
    print(f"wrote {scored.rows - scored.bad_rows:,} scores to {out}{quality}")
    if scored.bad_rows:
        print(
            f"left {scored.bad_rows:,} bad rows without one, and saved them to {bad_rows_path(out)}"
        )
    print(*summary, sep="\n")
