"""The stages of `hotrow demo`: train, convert, verify, build an engine, serve and score."""

from pathlib import Path

from hotrow.benchmarks.measure.timing import WARM_UP_CALLS, time_calls
from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import PLAN
from hotrow.bundle.signature import Arrays
from hotrow.client import Client
from hotrow.common.errors import HotrowError
from hotrow.common.metrics import auc, describe_quality, log_loss
from hotrow.features.encoding.encoder import encoding_of
from hotrow.features.readers.log import Log
from hotrow.features.synthetic import write_synthetic_log
from hotrow.pipelines.engine import build_bundle_engine
from hotrow.pipelines.serving import stop_on_termination
from hotrow.pipelines.training import CheckedRows, ModelOptions, RunOptions, Show, train_bundle
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.scoring.job import score_file
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from hotrow.serving.triton.server.serve import ServeOptions, serving
from hotrow.serving.verify.checks import CPU_TOLERANCE, GPU_TOLERANCE
from hotrow.serving.verify.comparison import compare

_SYNTHETIC_ROWS = 20_000
_TIMED_REQUESTS, _TIMED_BATCHES = 200, (1, 1024)


def _describe_latency(client: Client, inputs: Arrays, rows: int) -> str:
    batch = {name: array[:rows] for name, array in inputs.items()}
    timing = time_calls(lambda _: client.predict(batch), WARM_UP_CALLS + _TIMED_REQUESTS)
    return (
        f"latency through Triton at batch {len(next(iter(batch.values()))):,}: "
        f"p50 {timing.p50 / 1000:.2f} ms, p99 {timing.p99 / 1000:.2f} ms"
    )


def _try_server(client: Client, test: CheckedRows, show: Show) -> None:
    replies = client.predict(test.inputs)
    tolerance = CPU_TOLERANCE if why_no_gpu() else GPU_TOLERANCE
    show(str(compare("Triton", replies, "TensorFlow", test.scores, tolerance)))
    (scores,) = replies.values()
    quality = describe_quality(auc(test.labels, scores), log_loss(test.labels, scores))
    show(f"test through Triton: {quality}")
    for rows in _TIMED_BATCHES:
        show(_describe_latency(client, test.inputs, rows))


def run_demo(data: Path | None, out: Path, discard_updates: bool, show: Show) -> None:
    """Without `data`, it writes a synthetic log and uses that."""
    ensure_triton()
    if data is None:
        data = out / "synthetic.tsv"
        write_synthetic_log(data, _SYNTHETIC_ROWS)
    folder = out / "dlrm"
    run = RunOptions(onnx=out / "source.onnx", discard_updates=discard_updates)
    test = train_bundle(Log.open(data), folder, ModelOptions(), run, show)
    if test is None:
        raise HotrowError("the demo serves its model only on the chief; unset TF_CONFIG")
    bundle = Bundle.open(folder)
    engine = build_bundle_engine(bundle)
    show(f"wrote {folder / PLAN} with {engine.flavour} {engine.version}, for {engine.target}")
    stop_on_termination()
    with (
        serving([bundle], ServeOptions(Address.unused())) as server,
        Client(server.address.url) as client,
    ):
        scored = score_file(data, out / "scores.csv", client.predict, encoding_of(bundle))
        show(f"wrote {scored.rows:,} scores from Triton to {out / 'scores.csv'}")
        _try_server(client, test, show)
    show("stopped Triton")
