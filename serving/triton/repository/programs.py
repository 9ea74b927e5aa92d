"""The program that libtriton_hotrow.so runs for a deployment."""

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.serving.runtimes.base import Precision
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


def _tables_program(deployment: Deployment) -> Program:
    model = deployment.model
    widths = np.array(model.embedding_vecsize_per_table)
    keys = np.array(model.maxnum_catfeature_query_per_table_per_sample or 0)
    full_reply = deployment.max_batch * int((widths * keys).sum()) * np.float32().nbytes
    # The first axis of a request is no batch, so requests are never joined along it.
    signature = deployment.signature.model_copy(update={"independent_rows": False})
    limit = max(_LEAST_REPLY_LIMIT, full_reply)
    return Program.of(signature, limit, sample_keys=int(keys.sum()))


def program_of(deployment: Deployment) -> Program:
    bundle, max_batch = deployment.bundle, deployment.settings.max_batch
    if bundle is None:
        return _tables_program(deployment)
    if deployment.executor == "onnxruntime":
        return onnx_program(bundle, max_batch)
    from hotrow.serving.runtimes.compiling.program import compiled_program, lower_bundle

    gpu = deployment.gpus[0] if deployment.gpus else None
    lowered = lower_bundle(bundle, deployment.settings.precision or "fp32", gpu)
    return compiled_program(bundle, lowered, gpu, max_batch)
