"""Writes a Triton model repository for bundles."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from hotrow.features.encoding import FEATURES_PARAMETER, encoding_of
from hotrow.hps_config.bundle import PLAN, Bundle
from hotrow.hps_config.signature import TensorSpec
from hotrow.serving.runtimes.base import Precision, RuntimeName

# The stub ignores PYTHONPATH, through which hotrow itself may have been found.
_MODEL_PY = """\
import os
import sys

sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(":"))

from hotrow.serving.triton.backend import TritonPythonModel
"""


@dataclass(frozen=True)
class Deployment:
    bundle: Bundle
    runtime: RuntimeName
    """For the Python backend. "tensorrt" with `as_plan` goes to Triton's own backend instead."""
    as_plan: bool
    precision: Precision
    gpus: list[int]
    """Empty for the CPU."""
    max_batch: int


def _quoted(text: object) -> str:
    """JSON's escapes for quotes, backslashes and line ends are also protobuf's."""
    return json.dumps(str(text), ensure_ascii=False)


def _tensor(side: str, spec: TensorSpec, batched: bool) -> str:
    dims = spec.shape[1:] if batched else spec.shape
    # Triton cannot declare a scalar, so it gets one axis that is removed again for the model.
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    data_type = np_to_triton_dtype(np.dtype(spec.dtype))
    return f"{side} {{ name: {_quoted(spec.name)} data_type: TYPE_{data_type} {shape} }}"


def model_config(deployment: Deployment) -> str:
    bundle = deployment.bundle
    manifest = bundle.manifest
    # A tensor with only a batch axis would change rank for clients, so such models go unbatched.
    batched = manifest.is_batched and all(
        len(s.shape) > 1 for s in (*manifest.inputs, *manifest.outputs)
    )
    lines = [
        f"name: {_quoted(manifest.model)}",
        'platform: "tensorrt_plan"' if deployment.as_plan else 'backend: "python"',
        f"max_batch_size: {deployment.max_batch if batched else 0}",
        *(_tensor("input", spec, batched) for spec in manifest.inputs),
        *(_tensor("output", spec, batched) for spec in manifest.outputs),
    ]
    if batched:
        lines.append("dynamic_batching { }")
    place = f"KIND_GPU gpus: {deployment.gpus}" if deployment.gpus else "KIND_CPU"
    lines.append(f"instance_group {{ count: 1 kind: {place} }}")
    parameters: dict[str, object] = {}
    if not deployment.as_plan:
        parameters |= {
            "bundle": bundle.folder,
            "runtime": deployment.runtime,
            "precision": deployment.precision,
        }
    if encoding := encoding_of(bundle):
        # Clients encode raw rows themselves, with the settings of the model that is being served.
        parameters[FEATURES_PARAMETER] = encoding.model_dump_json()
    lines += [
        f'parameters {{ key: "{key}" value {{ string_value: {_quoted(value)} }} }}'
        for key, value in parameters.items()
    ]
    return "\n".join(lines) + "\n"


def write_model(repository: Path, deployment: Deployment) -> None:
    version = repository / deployment.bundle.manifest.model / "1"
    version.mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(model_config(deployment), encoding="utf-8")
    if deployment.as_plan:
        shutil.copyfile(deployment.bundle.folder / PLAN, version / PLAN)
    else:
        (version / "model.py").write_text(_MODEL_PY)
