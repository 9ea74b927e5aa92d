"""`hotrow demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotrow.commands.engine import engine
from hotrow.commands.serve import stop_on_termination
from hotrow.pipelines.training import train_bundle
from hotrow.training.settings import PRESETS

if TYPE_CHECKING:
    from hotrow.bundle.signature import Arrays
    from hotrow.client import Client

_TIMED_REQUESTS = 200


def _print_latency(client: "Client", inputs: "Arrays", rows: int) -> None:
    from hotrow.benchmarks.timing import WARM_UP_CALLS, time_calls

    batch = {name: array[:rows] for name, array in inputs.items()}
    timing = time_calls(lambda _: client.predict(batch), WARM_UP_CALLS + _TIMED_REQUESTS)
    print(
        f"latency through Triton at batch {len(next(iter(batch.values()))):,}: "
        f"p50 {timing.p50 / 1000:.2f} ms, p99 {timing.p99 / 1000:.2f} ms"
    )


def demo(
    data: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DATA]", help="A labelled log in Criteo's format; by default made up."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for what the demo writes.")] = Path(
        "build/demo"
    ),
) -> None:
    """Run the whole path: train, convert, verify, build, serve, score."""
    from hotrow.bundle.bundle import Bundle
    from hotrow.client import Client
    from hotrow.common.metrics import auc, describe_quality, log_loss
    from hotrow.features.encoding.encoder import encoding_of
    from hotrow.features.synthetic import write_synthetic_log
    from hotrow.plugin.lookup.table import why_no_gpu
    from hotrow.serving.scoring import score_file
    from hotrow.serving.triton.installation import ensure_triton
    from hotrow.serving.triton.server.process import Address
    from hotrow.serving.triton.server.serve import ServeOptions, serving
    from hotrow.serving.verify.checks import CPU_TOLERANCE, GPU_TOLERANCE
    from hotrow.serving.verify.comparison import compare

    ensure_triton()
    if data is None:
        data = out / "synthetic.tsv"
        write_synthetic_log(data)
    bundle = out / "dlrm"
    test, expected = train_bundle(data, bundle, PRESETS["small"], onnx=out / "source.onnx")
    engine(bundle)
    opened = Bundle.open(bundle)
    stop_on_termination()
    with (
        serving([opened], ServeOptions(Address.unused())) as server,
        Client(server.address.url) as client,
    ):
        scored = score_file(data, out / "scores.csv", client.predict, encoding_of(opened))
        print(f"wrote {scored.rows:,} scores from Triton to {out / 'scores.csv'}")
        replies = client.predict(test.inputs)
        tolerance = CPU_TOLERANCE if why_no_gpu() else GPU_TOLERANCE
        print(compare("Triton", replies, "TensorFlow", expected, tolerance))
        (scores,) = replies.values()
        quality = describe_quality(auc(test.labels, scores), log_loss(test.labels, scores))
        print(f"test through Triton: {quality}")
        for rows in (1, 1024):
            _print_latency(client, test.inputs, rows)
    print("stopped Triton")
