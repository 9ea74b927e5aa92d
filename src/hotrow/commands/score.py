"""`hotrow score`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.options import Precision, Runtime
from hotrow.common.errors import HotrowError


def score(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A click log, or an .npz of the model's inputs.")
    ],
    out: Annotated[Path, typer.Option(metavar="OUT.csv")],
    url: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Score on a server.")] = None,
    model: Annotated[str | None, typer.Option(help="Which, if the server has several.")] = None,
    bundle: Annotated[Path | None, typer.Option(help="Score in this process.")] = None,
    runtime: Runtime = "auto",
    precision: Precision = "fp32",
) -> None:
    """Score a file: one row out for each row in, in order."""
    from hotrow.common.metrics import describe_quality
    from hotrow.features.encoding import FEATURES_PARAMETER, Encoding, encoding_of
    from hotrow.serving.scoring import score_file

    if url is not None and bundle is None:
        from hotrow.serving.client.http import Client

        if (runtime, precision) != ("auto", "fp32"):
            raise HotrowError("--runtime and --precision go with --bundle; a server has its own")
        with Client(url, model) as client:
            features = client.parameters.get(FEATURES_PARAMETER)
            encoding = Encoding.parse(features, url) if features else None
            scored = score_file(file, out, client.predict, encoding)
    elif bundle is not None and url is None:
        from hotrow.hps_config.bundle import Bundle
        from hotrow.serving.runtimes.choice import load

        loaded = load(bundle, runtime, precision=precision)
        scored = score_file(file, out, loaded.predict, encoding_of(Bundle.open(bundle)))
    else:
        raise HotrowError("expected exactly one of --url HOST:PORT and --bundle BUNDLE")
    quality = (
        "" if scored.log_loss is None else f" ({describe_quality(scored.auc, scored.log_loss)})"
    )
    print(f"wrote {scored.rows:,} scores to {out}{quality}")
