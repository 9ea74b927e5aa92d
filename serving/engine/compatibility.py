"""Says whether an engine suits a TensorRT and a GPU. Each function gives a reason or "".

TensorRT loads an engine only in the very build that made it, and only on GPUs of the compute
capability that it was built on. TensorRT-RTX compiles it for whichever supported GPU loads it.
"""

import re
from collections.abc import Iterable

from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.system.gpus import Gpu, find_driver

_RTX_CAPABILITIES, _FIRST_OPEN_RTX_MAJOR = ("8.0", "8.6", "8.9"), 12


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:4]))


def is_same_build(first: str, second: str) -> bool:
    """TensorRT requires all four numbers to match. One that is not known is assumed to."""
    return all(a == b for a, b in zip(release(first), release(second), strict=False))


def runs_rtx(gpu: Gpu) -> bool:
    capability = gpu.compute_capability
    return capability in _RTX_CAPABILITIES or release(capability)[0] >= _FIRST_OPEN_RTX_MAJOR


def why_not_in_version(record: EngineRecord, version: str | None, holder: str) -> str:
    """`holder` is what has TensorRT `version`. An unknown version is left to TensorRT to refuse."""
    if version is None or is_same_build(version, record.version):
        return ""
    return (
        f"the engine is from {record.flavour} {record.version}, but {holder} has {version}; "
        "run `hotrow engine` with that version"
    )


def why_not_on_gpus(record: EngineRecord, devices: Iterable[int]) -> str:
    """`devices` are GPUs of this machine. One that is absent is reported when it is opened."""
    driver = find_driver()
    gpus = dict(enumerate(driver.gpus if driver else []))
    for device in devices:
        if (gpu := gpus.get(device)) is None:
            continue
        if record.flavour == "tensorrt-rtx" and not runs_rtx(gpu):
            return (
                f"TensorRT-RTX does not support GPU {device}, {gpu}; run `pip install tensorrt` "
                "and `hotrow engine`"
            )
        if record.gpu and record.gpu.compute_capability != gpu.compute_capability:
            return (
                f"the engine is for {record.gpu}, but GPU {device} is {gpu}; "
                "run `hotrow engine` on that kind of GPU"
            )
    return ""
