"""`hotrow score`."""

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
        raise HotrowError("--header must have the form 'NAME: VALUE'")
    pairs = (line.split(":", 1) for line in lines)
    return {name.strip(): value.strip() for name, value in pairs}


def score(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A log, a folder or glob of them, or an .npz of the inputs."
        ),
    ],
    out: Annotated[
        Path, typer.Option(metavar="OUT.csv", help="The file to write: CSV, or OUT.parquet.")
    ],
    url: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="Score on a server. Repeat it to use several."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model, if there are several.")] = None,
    bundle: Annotated[Path | None, typer.Option(help="Score with this bundle, in process.")] = None,
    runtime: Runtime = "auto",
    precision: ServedPrecision = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Copy this column to the output; '' copies none. By default, the row ids.",
        ),
    ] = None,
    skip_bad_rows: SkipBadRows = False,
    allow_updates: Annotated[
        bool,
        typer.Option(
            "--allow-updates",
            help="Continue, or resume, even if the model's tables receive a live update.",
        ),
    ] = False,
    separator: Separator = None,
    decimal: Decimal = None,
    encoding: TextEncoding = None,
    join: Join = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=256, help="The requests in flight to each server.")
    ] = 8,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=86400, help="Seconds for a request, retries included.")
    ] = 60.0,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Send it with each request.")
    ] = None,
    ca_certificate: Annotated[
        Path | None, typer.Option(metavar="PEM", help="The authority to trust for TLS.")
    ] = None,
    trust_engine: TrustEngine = False,
    trust_stores: TrustStores = False,
) -> None:
    """Score a file: one row out for each row in, in order. Run it again to resume after a kill."""
    if bool(url) == bool(bundle):
        raise HotrowError("give exactly one of --url HOST:PORT and --bundle BUNDLE")
    if url and (runtime != "auto" or precision):
        raise HotrowError("--runtime and --precision need --bundle, since a server has its own")
    if bundle and (model or header or ca_certificate):
        raise HotrowError("--model, --header and --ca-certificate need --url")
    from hotrow.client.transports.base import Certificates, Endpoint
    from hotrow.common.metrics import describe_quality
    from hotrow.pipelines import scoring
    from hotrow.serving.scoring.inputs import holds_arrays
    from hotrow.serving.scoring.output import bad_rows_path

    if holds_arrays(file) and (join or separator or decimal or encoding or skip_bad_rows):
        warn("the options for reading a log have no effect on an .npz")
    source = file if holds_arrays(file) else open_log(file, separator, decimal, encoding, join)
    kept = None if keep is None else [column for column in keep if column]
    options = scoring.ScoreOptions(kept, skip_bad_rows, allow_updates)
    scoring.keep_freed_memory()
    if bundle:
        report = scoring.score_with_bundle(
            source,
            out,
            bundle,
            options,
            runtime=runtime,
            precision=precision,
            trust_engine=trust_engine,
            trust_stores=trust_stores,
        )
    else:
        headers, certificates = _parse_headers(header or []), Certificates(ca_certificate)
        urls = ",".join(url or []).split(",")
        endpoints = [Endpoint.parse(each.strip(), headers, certificates) for each in urls]
        report = scoring.score_on_servers(
            source, out, endpoints, options, model=model, concurrency=concurrency, timeout=timeout
        )

    scored, quality = report.scored, ""
    if scored.log_loss is not None:
        quality = f" ({describe_quality(scored.auc, scored.log_loss)})"
    print(f"wrote {scored.rows - scored.bad_rows:,} scores to {out}{quality}")
    if scored.bad_rows:
        print(f"left {scored.bad_rows:,} bad rows unscored, and saved them to {bad_rows_path(out)}")
    if scored.blank_rows:
        print(f"skipped {scored.blank_rows:,} blank rows, which have no row in the output")
    for column, count in scored.cut_bags.items():
        print(f"cut {count:,} bags of {column} short, to the length that the model was trained on")
    print(*report.timing, sep="\n")
