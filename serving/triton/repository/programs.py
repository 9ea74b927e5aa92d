"""The program that libtriton_hotrow.so runs for a deployment."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.graph_surgery.ir.protos import import_graph, read_bundle_graph
from hotrow.graph_surgery.passes.batching.plan import BatchPlan, plan_batches
from hotrow.serving.runtimes.base import Precision
from hotrow.serving.runtimes.encoding import program_with_encoder, without_encoder
from hotrow.serving.runtimes.preparing import ProgramPreparer, check_released_graph
from hotrow.serving.runtimes.program import Program, onnx_program
from hotrow.serving.triton.repository.deployment import Deployment

# A reply of bare tables is far larger than its request, so without a limit a small request could
# take gigabytes.
_LEAST_REPLY_LIMIT = 64 << 20


def why_not_compiled(bundle: Bundle, precision: Precision, gpus: list[int]) -> str:
    """Compile the bundle unless that has been done, and return why it cannot be, or nothing."""
    # PyTorch is imported only for the models that need it.
    from hotrow.serving.runtimes.compiling.code import NotCompiledError, check_alike, compiled_code
    from hotrow.serving.runtimes.compiling.program import lower_bundle

    gpu = gpus[0] if gpus else None
    try:
        check_alike(gpus)
        compiled_code(lower_bundle(bundle, precision, gpu), gpu)
    except NotCompiledError as error:
        return str(error)
    return ""


def why_not_joined(bundle: Bundle) -> str:
    """Return why ranking requests cannot share a batch, even with independent candidates."""
    if not bundle.manifest.shared:
        return ""
    return plan_batches(import_graph(read_bundle_graph(bundle)), bundle.manifest)[1].why_not_joined


def _tables_program(deployment: Deployment) -> Program:
    model = deployment.model
    widths = np.array(model.embedding_vecsize_per_table)
    keys = np.array(model.maxnum_catfeature_query_per_table_per_sample or 0)
    full_reply = deployment.max_batch * int((widths * keys).sum()) * np.float32().nbytes
    limit = max(_LEAST_REPLY_LIMIT, full_reply)
    # The first axis of a request is no batch, so requests are never joined along it.
    return Program.of(deployment.signature, BatchPlan("whole"), limit, sample_keys=int(keys.sum()))


def program_of(deployment: Deployment) -> Program:
    if deployment.bundle is None:
        return _tables_program(deployment)
    check_released_graph(bundle := deployment.bundle.with_latest_weights())
    return _bundle_program(deployment, bundle)


@contextmanager
def preparing_weights(deployment: Deployment, folder: Path) -> Iterator[ProgramPreparer | None]:
    """Prepare each release's weights for the program in `folder`, until the block ends."""
    if deployment.bundle is None or not deployment.is_native:
        yield None
        return
    description = json.loads((folder / "program.json").read_text(encoding="utf-8"))
    (prepared := folder / "prepared").mkdir()
    make_program = partial(_bundle_program, deployment)
    with closing(ProgramPreparer(deployment.bundle, description, make_program, prepared)) as each:
        yield each


def _bundle_program(deployment: Deployment, bundle: Bundle) -> Program:
    return program_with_encoder(bundle, _graph_program(deployment, without_encoder(bundle)))


def _graph_program(deployment: Deployment, bundle: Bundle) -> Program:
    max_batch = deployment.settings.max_batch
    if deployment.executor == "onnxruntime":
        return onnx_program(bundle, max_batch)
    from hotrow.serving.runtimes.compiling.program import compiled_program, lower_bundle

    gpu = deployment.gpus[0] if deployment.gpus else None
    lowered = lower_bundle(bundle, deployment.settings.precision or "fp32", gpu)
    return compiled_program(bundle, lowered, gpu, max_batch)
