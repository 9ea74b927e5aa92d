"""Chooses the SageMaker instance type that a deployment needs."""

from hotrow.serving.engine.record import read_engine_record
from hotrow.serving.system.gpus import Gpu
from hotrow.serving.triton.repository.deployment import Deployment

_CPU = "ml.c6i.xlarge"
# For each kind of GPU, by its name and compute capability: the smallest type with each number of
# GPUs. Of the kinds with one capability, the first is taken for a GPU that AWS does not offer.
_GPU_TYPES = {
    ("T4", "7.5"): {1: "ml.g4dn.xlarge", 4: "ml.g4dn.12xlarge"},
    ("A100", "8.0"): {8: "ml.p4d.24xlarge"},
    ("A10G", "8.6"): {1: "ml.g5.xlarge", 4: "ml.g5.12xlarge", 8: "ml.g5.48xlarge"},
    ("L4", "8.9"): {1: "ml.g6.xlarge", 4: "ml.g6.12xlarge", 8: "ml.g6.48xlarge"},
    ("L40S", "8.9"): {1: "ml.g6e.xlarge", 4: "ml.g6e.12xlarge", 8: "ml.g6e.48xlarge"},
    ("H100", "9.0"): {1: "ml.p5.4xlarge", 8: "ml.p5.48xlarge"},
    ("H200", "9.0"): {8: "ml.p5en.48xlarge"},
    ("B200", "10.0"): {8: "ml.p6-b200.48xlarge"},
    ("B300", "10.3"): {8: "ml.p6-b300.48xlarge"},
    ("6000", "12.0"): {1: "ml.g7e.2xlarge", 2: "ml.g7e.12xlarge", 4: "ml.g7e.24xlarge"},
}
_USUAL_GPU = Gpu(name="A10G", compute_capability="8.6")
_SMALLEST_WITH_FP8 = Gpu(name="L4", compute_capability="8.9")


def instance_type_with(gpu: Gpu, count: int) -> str | None:
    """Returns None if no type has `count` GPUs of that compute capability."""
    kinds = [kind for kind in _GPU_TYPES if kind[1] == gpu.compute_capability]
    kinds.sort(key=lambda kind: kind[0] not in gpu.name.replace("-", " ").split())
    fitting = (name for kind in kinds for size, name in _GPU_TYPES[kind].items() if size >= count)
    return next(fitting, None)


def instance_type_for(deployment: Deployment) -> str | None:
    """An engine runs only on GPUs of the compute capability that it was built on."""
    if not deployment.gpus:
        return _CPU
    gpu: Gpu | None = _SMALLEST_WITH_FP8 if deployment.settings.precision == "fp8" else _USUAL_GPU
    if deployment.bundle and deployment.executor == "tensorrt_plan":
        gpu = read_engine_record(deployment.bundle).gpu
    return instance_type_with(gpu, max(deployment.gpus) + 1) if gpu else None
