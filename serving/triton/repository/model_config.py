"""The text of a model's config.pbtxt."""

import json
from collections.abc import Mapping
from pathlib import Path

from hotrow.bundle.signature import DYNAMIC, TensorSpec
from hotrow.client.served import MAX_ROWS_PARAMETER
from hotrow.client.transports.base import TRITON_TYPES
from hotrow.features.encoding.encoder import FEATURES_PARAMETER, encoding_of
from hotrow.serving.triton.repository.deployment import Deployment


def quoted(text: object) -> str:
    """JSON's escapes for quotes, backslashes and line ends are also protobuf's."""
    return json.dumps(str(text), ensure_ascii=False)


def _data_type(spec: TensorSpec) -> str:
    kind = "STRING" if spec.dtype == "string" else TRITON_TYPES[spec.numpy_dtype]
    return f"data_type: TYPE_{kind}"


def _dims(spec: TensorSpec, deployment: Deployment) -> list[int]:
    return spec.shape[1:] if deployment.max_batch else spec.shape


def _tensor(side: str, spec: TensorSpec, deployment: Deployment) -> str:
    # Triton has no scalars, so one gets an axis, which our backend removes again.
    shape = f"dims: {_dims(spec, deployment) or [1]}"
    ragged = " allow_ragged_batch: true" * (side == "input" and deployment.executor == "tables")
    return f"{side} {{ name: {quoted(spec.name)} {_data_type(spec)} {shape}{ragged} }}"


def _scheduler(deployment: Deployment) -> list[str]:
    """Sets no queue policy, which would stall requests: see plugin/triton/gate/queue.cpp."""
    settings = deployment.settings
    if not (settings.dynamic_batching and deployment.max_batch):
        return []
    return [
        "dynamic_batching {",
        *(f"  preferred_batch_size: {size}" for size in settings.preferred_batch_sizes),
        f"  max_queue_delay_microseconds: {settings.queue_delay_us}",
        "}",
    ]


def _warm_up(deployment: Deployment) -> list[str]:
    """The Python backend warms itself. Only for the batch axis is a size known to fit an engine."""
    specs, rows = deployment.signature.inputs, max(1, deployment.max_batch)
    if deployment.executor != "tensorrt_plan" or any(
        DYNAMIC in _dims(s, deployment) for s in specs
    ):
        return []
    inputs = [
        f"  inputs {{ key: {quoted(spec.name)} value {{ {_data_type(spec)} "
        f"dims: {_dims(spec, deployment)} zero_data: true }} }}"
        for spec in specs
    ]
    return ["model_warmup {", f'  name: "zeros" batch_size: {rows}', *inputs, "}"]


def _parameters(deployment: Deployment, view: Path) -> dict[str, object]:
    parameters: dict[str, object] = {
        "runtime": deployment.executor,
        "view": view,
        "max_queue": deployment.settings.max_queue,
    }
    if deployment.frozen_tables:
        parameters["frozen_tables"] = deployment.frozen_tables
    if not (bundle := deployment.bundle):
        return parameters | {"hps_config": deployment.source}
    parameters |= {"bundle": bundle.folder, "bundle_id": bundle.manifest.id}
    if deployment.max_rows:
        parameters[MAX_ROWS_PARAMETER] = deployment.max_rows
    if precision := deployment.settings.precision:
        parameters["precision"] = precision
    if encoding := encoding_of(bundle):
        # Clients encode raw rows themselves, with the settings of the model that is being served.
        parameters[FEATURES_PARAMETER] = encoding.model_dump_json()
    return parameters


def parameter_lines(deployment: Deployment, view: Path, further: Mapping[str, str]) -> list[str]:
    return [
        f'parameters {{ key: "{key}" value {{ string_value: {quoted(value)} }} }}'
        for key, value in {**_parameters(deployment, view), **further}.items()
    ]


def interface(deployment: Deployment, version: int, kind: str) -> list[str]:
    return [
        f"name: {quoted(deployment.name)}",
        kind,
        f"version_policy {{ specific {{ versions: {version} }} }}",
        f"max_batch_size: {deployment.max_batch}",
        *(_tensor("input", spec, deployment) for spec in deployment.signature.inputs),
        *(_tensor("output", spec, deployment) for spec in deployment.signature.outputs),
    ]


def model_config(deployment: Deployment, version: int, view: Path, **parameters: str) -> str:
    """`view` is where the backend finds what it serves, relative to the model's folder."""
    gpus = deployment.gpus
    place = f"KIND_GPU gpus: {gpus}" if gpus else "KIND_CPU"
    is_plan = deployment.executor == "tensorrt_plan"
    lines = [
        *interface(
            deployment, version, 'platform: "tensorrt_plan"' if is_plan else 'backend: "python"'
        ),
        *_scheduler(deployment),
        f"instance_group {{ count: {deployment.settings.instances} kind: {place} }}",
        *_warm_up(deployment),
        *parameter_lines(deployment, view, parameters),
    ]
    return "\n".join(lines) + "\n"
