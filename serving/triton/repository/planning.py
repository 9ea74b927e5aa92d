"""Chooses the deployment of a bundle, or of a configuration's bare tables."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG, TEXT
from hotrow.bundle.signature import DYNAMIC, Signature, TensorSpec
from hotrow.common.errors import HotrowError, require
from hotrow.features.encoding.raw_columns import with_raw_columns
from hotrow.graph_surgery.analysis.batching import with_batching_verdict
from hotrow.graph_surgery.analysis.table_copies import tables_copied_into_graph
from hotrow.hps_config.config import HpsConfig, read_config
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.engine.compatibility import why_not_in_version, why_not_on_gpus
from hotrow.serving.engine.origin import read_trusted_engine
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.runtimes.base import RuntimeName
from hotrow.serving.runtimes.choice import why_torch_has_no_gpu
from hotrow.serving.runtimes.encoding import without_encoder
from hotrow.serving.triton.installation import Installation
from hotrow.serving.triton.repository.deployment import Deployment, Ensemble, Executor
from hotrow.serving.triton.repository.programs import why_not_compiled, why_not_joined
from hotrow.serving.triton.repository.settings import ServingSettings
from hotrow.serving.triton.tensorrt_backend import tensorrt_version_of

KEYS, NUMKEYS, ROWS = "KEYS", "NUMKEYS", "OUTPUT0"
_TABLES_SIGNATURE = Signature(
    inputs=[
        TensorSpec(name=KEYS, dtype="int64", shape=[DYNAMIC, DYNAMIC]),
        TensorSpec(name=NUMKEYS, dtype="int32", shape=[DYNAMIC, DYNAMIC]),
    ],
    outputs=[TensorSpec(name=ROWS, dtype="float32", shape=[DYNAMIC, DYNAMIC])],
)


def _no_obstacle(*_: object) -> str:
    return ""


def _why_triton_refuses(triton: Installation | None, record: EngineRecord) -> str:
    if triton is None:
        return ""
    if not triton.has_tensorrt_backend:
        return "this Triton has no TensorRT backend"
    return why_not_in_version(record, tensorrt_version_of(triton), "Triton")


@dataclass(frozen=True)
class Capabilities:
    """What the serving machine can run. By default, it is assumed to run everything.

    Each function says why something cannot run, or returns an empty string. They are called only
    when needed, since asking PyTorch takes seconds.
    """

    why_no_gpu: Callable[[], str] = _no_obstacle
    why_torch_has_no_gpu: Callable[[], str] = _no_obstacle
    why_triton_refuses: Callable[[EngineRecord], str] = _no_obstacle
    why_gpus_refuse: Callable[[EngineRecord, list[int]], str] = _no_obstacle
    is_this_machine: bool = False
    """A program names this machine's libraries, so a bundle for another gets the Python backend."""

    @classmethod
    def of_this_machine(cls, triton: Installation | None) -> Self:
        refusal = functools.partial(_why_triton_refuses, triton)
        return cls(why_no_gpu, why_torch_has_no_gpu, refusal, why_not_on_gpus, is_this_machine=True)


def _no_ensemble(bundle: Bundle) -> None:
    if (bundle.folder / TEXT).exists():
        raise HotrowError(f"{bundle.folder}: a text model cannot be served without its ensemble")


@dataclass(frozen=True)
class ServeOverrides:
    """The caller's choices, which take precedence over a bundle's own settings."""

    runtime: RuntimeName = "auto"
    gpus: list[int] | None = None
    """By default each model's deployed_device_list, if there is a GPU."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keys of serving.json."""
    ensemble_of: Callable[[Bundle], Ensemble | None] = _no_ensemble
    """Lets a layer above this one put steps around a bundle's graph."""
    raw_columns: bool = False
    """Whether models from `hotrow train` take their log's columns in place of keys."""

    def with_settings(self, **values: Any) -> Self:
        """A copy with these settings too. A value of None changes nothing."""
        given = {key: value for key, value in values.items() if value is not None}
        return dataclasses.replace(self, settings={**self.settings, **given})


@dataclass(frozen=True)
class _Choice:
    executor: Executor
    is_on_gpus: bool
    batch_limit: int
    reasons: list[str]
    """Why faster executors were passed over."""
    engine: EngineRecord | None = None


def _choose_plan(
    bundle: Bundle,
    gpus: list[int],
    settings: ServingSettings,
    capabilities: Capabilities,
    ensemble: Ensemble | None,
) -> _Choice:
    """Fails, with the reason, unless Triton's own TensorRT backend can serve the bundle."""
    if bundle.manifest.encoded_inputs:
        raise HotrowError("TensorRT cannot turn raw ids into keys")
    if why := capabilities.why_no_gpu():
        raise HotrowError(why)
    if ensemble and ensemble.why_no_plan:
        raise HotrowError(ensemble.why_no_plan)
    if not all(spec.shape for spec in (*bundle.manifest.inputs, *bundle.manifest.outputs)):
        raise HotrowError("Triton's TensorRT backend takes no scalars")
    record = read_trusted_engine(bundle)
    if settings.precision not in (None, record.precision):
        raise HotrowError(f"the engine is {record.precision}")
    if record.flavour != "tensorrt":
        raise HotrowError(f"Triton cannot load an engine from {record.flavour}")
    if why := capabilities.why_triton_refuses(record) or capabilities.why_gpus_refuse(record, gpus):
        raise HotrowError(why)
    limit = min(record.max_batch, settings.max_batch or record.max_batch)
    return _Choice("tensorrt_plan", True, limit, [], record)


def _choose_executor(
    bundle: Bundle,
    overrides: ServeOverrides,
    settings: ServingSettings,
    capabilities: Capabilities,
    ensemble: Ensemble | None,
) -> _Choice:
    runtime, reasons, record = overrides.runtime, [], None
    gpus = overrides.gpus or bundle.config.deployed_device_list
    if runtime in ("auto", "tensorrt"):
        try:
            return _choose_plan(bundle, gpus, settings, capabilities, ensemble)
        except HotrowError as error:
            reasons.append(f"not tensorrt_plan: {error}")
    if runtime == "onnxruntime":
        no_gpu = "the onnxruntime runtime runs on the CPU"
    elif runtime == "tensorrt":
        no_gpu = capabilities.why_no_gpu()
    else:
        no_gpu = capabilities.why_torch_has_no_gpu()
    if no_gpu and (overrides.gpus or runtime == "tensorrt"):
        raise HotrowError(f"the options ask for a GPU, but {no_gpu}")
    if runtime == "tensorrt":
        record = read_trusted_engine(bundle)  # The Python backend trusts whatever it is given.
        if why := capabilities.why_gpus_refuse(record, gpus):
            raise HotrowError(f"{bundle.folder}: {why}")
    if no_gpu and runtime != "torch" and settings.precision not in (None, "fp32"):
        raise HotrowError(
            f"the options or {bundle.folder}'s serving.json ask for a GPU, with precision "
            f"{settings.precision}, but {no_gpu}; pass --precision fp32"
        )
    if runtime == "auto":
        runtime = "onnxruntime" if no_gpu else "torch"
        if no_gpu:
            reasons.append(f"not torch: {no_gpu}")
    limit = settings.max_batch or bundle.config.max_batch_size
    return _Choice(runtime, not no_gpu, limit, reasons, record)


def _check_updates_can_reach(bundle: Bundle) -> None:
    if "update_source" not in bundle.stores:
        return
    for table, holder in tables_copied_into_graph(bundle).items():
        raise HotrowError(
            f"{bundle.folder / CONFIG}: update_source would change the table {table}, but not its "
            f"copy in the graph ({holder}); convert the model with --no-table-copies"
        )


def deploy_bundle(
    bundle: Bundle, overrides: ServeOverrides, capabilities: Capabilities
) -> Deployment:
    bundle.check_stores_allowed()
    _check_updates_can_reach(bundle)
    bundle = with_batching_verdict(bundle)
    if overrides.raw_columns:
        bundle = with_raw_columns(bundle)
    settings = ServingSettings.of(bundle).changed(**overrides.settings)
    ensemble = overrides.ensemble_of(bundle)
    signature = ensemble.signature if ensemble else bundle.manifest
    choice = _choose_executor(bundle, overrides, settings, capabilities, ensemble)
    gpus = (overrides.gpus or bundle.config.deployed_device_list) if choice.is_on_gpus else []

    # Triton would change the rank of a tensor that has only a batch axis, so such a model declares
    # no batch axis either.
    has_inner_axes = all(len(spec.shape) > 1 for spec in (*signature.inputs, *signature.outputs))
    is_batched = bundle.manifest.is_batched
    max_batch = 0
    if is_batched and has_inner_axes and settings.max_batch != 0:
        max_batch = choice.batch_limit
    max_rows = None
    if bundle.manifest.can_split and not max_batch and choice.executor == "tensorrt_plan":
        max_rows = choice.batch_limit
    reasons = choice.reasons
    is_native = choice.executor in ("torch", "onnxruntime") and not ensemble
    if is_native and not capabilities.is_this_machine:
        is_native, reasons = False, [*reasons, "not the native backend: it is for another machine"]
    if is_native and choice.executor == "torch":
        require("torch", "torch")
        if why := why_not_compiled(bundle, settings.precision or "fp32", gpus):
            is_native, reasons = False, [*reasons, f"not compiled: {why}"]
    if bundle.manifest.encoded_inputs and not is_native:
        if overrides.runtime != "auto" or overrides.gpus or not capabilities.is_this_machine:
            raise HotrowError(
                f"{bundle.folder}: only hotrow's native backend turns raw ids into keys, with the "
                f"onnxruntime or the compiled torch runtime ({'; '.join(reasons)})"
            )
        on_cpu = dataclasses.replace(overrides, runtime="onnxruntime")
        return dataclasses.replace(deploy_bundle(bundle, on_cpu, capabilities), reasons=reasons)
    if bundle.manifest.why_unbatched:
        reasons = [*reasons, f"each request runs alone: {bundle.manifest.why_unbatched}"]
    elif is_native and (why := why_not_joined(without_encoder(bundle))):
        reasons = [*reasons, f"requests are not joined: {why}"]
    return Deployment(
        name=settings.name or bundle.manifest.model,
        source=bundle.folder,
        executor=choice.executor,
        gpus=gpus,
        settings=settings,
        max_batch=max_batch,
        signature=signature,
        config=HpsConfig.read(bundle.folder / CONFIG),
        model=bundle.config,
        bundle=bundle,
        reasons=reasons,
        max_rows=max_rows,
        engine=choice.engine,
        ensemble=ensemble,
        is_native=is_native,
    )


def deploy_tables(
    path: Path, overrides: ServeOverrides, capabilities: Capabilities
) -> list[Deployment]:
    """One deployment for each model of an HPS configuration, with the protocol of HPS's backend."""
    config = read_config(path).located(path)
    settings = ServingSettings(format_version=1).changed(**overrides.settings)
    no_gpu = capabilities.why_no_gpu()
    if no_gpu and overrides.gpus:
        raise HotrowError(f"the options ask for a GPU, but {no_gpu}")
    deployments = []
    for model in config.models:
        is_on_gpus = model.gpucache and not no_gpu
        deployment = Deployment(
            name=model.model,
            source=path.absolute(),
            executor="tables",
            gpus=(overrides.gpus or model.deployed_device_list) if is_on_gpus else [],
            settings=settings,
            max_batch=min(settings.max_batch or model.max_batch_size, 2**31 - 1),
            signature=_TABLES_SIGNATURE,
            config=config,
            model=model,
            reasons=[no_gpu] if no_gpu else [],
            is_native=True,
        )
        deployments.append(deployment)
    return deployments
