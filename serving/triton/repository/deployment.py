"""Decides how a bundle, or a configuration's bare tables, will be served."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from hotrow.bundle.bundle import CONFIG, Bundle
from hotrow.bundle.signature import DYNAMIC, Signature, TensorSpec
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig, ModelConfig, read_config
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.engine.origin import read_trusted_engine
from hotrow.serving.runtimes.base import RuntimeName
from hotrow.serving.runtimes.choice import why_torch_has_no_gpu
from hotrow.serving.settings import ServingSettings
from hotrow.serving.triton.installation import Installation
from hotrow.text.description import Description

Executor = Literal["tensorrt_plan", "tensorrt", "torch", "onnxruntime", "tables", "strings"]
"""Triton's own TensorRT backend, or what runs in its Python backend."""

KEYS, NUMKEYS, ROWS = "KEYS", "NUMKEYS", "OUTPUT0"
_TABLES_SIGNATURE = Signature(
    inputs=[
        TensorSpec(name=KEYS, dtype="int64", shape=[DYNAMIC, DYNAMIC]),
        TensorSpec(name=NUMKEYS, dtype="int32", shape=[DYNAMIC, DYNAMIC]),
    ],
    outputs=[TensorSpec(name=ROWS, dtype="float32", shape=[DYNAMIC, DYNAMIC])],
)


@dataclass(frozen=True)
class Machine:
    """Each function says why something cannot run there, or nothing. By default, all can."""

    why_no_gpu: Callable[[], str] = str
    why_torch_has_no_gpu: Callable[[], str] = str
    why_no_plans: Callable[[], str] = str

    @classmethod
    def this_one(cls, triton: Installation | None) -> Self:
        lacks_plans = triton is not None and not triton.has_tensorrt_backend
        lack = "this Triton has no TensorRT backend" if lacks_plans else ""
        return cls(why_no_gpu, why_torch_has_no_gpu, lambda: lack)


@dataclass(frozen=True)
class Wishes:
    """What the flags ask for."""

    runtime: RuntimeName = "auto"
    gpus: list[int] | None = None
    """By default each model's deployed_device_list, if there is a GPU."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Keys of serving.json, which override a bundle's own unless they are None."""

    def with_settings(self, **values: Any) -> Self:
        given = {key: value for key, value in values.items() if value is not None}
        return dataclasses.replace(self, settings={**self.settings, **given})


@dataclass(frozen=True)
class Deployment:
    name: str
    source: Path
    """The bundle's folder, or the configuration of bare tables."""
    executor: Executor
    gpus: list[int]
    """Empty for the CPU."""
    settings: ServingSettings
    max_batch: int
    """Triton's: 0 where requests cannot be joined along a first axis."""
    signature: Signature
    config: HpsConfig
    model: ModelConfig
    bundle: Bundle | None = None
    frozen_tables: Path | None = None
    """An earlier version's source, whose tables stay in service in place of this one's."""
    reasons: Sequence[str] = ()
    """Why faster ways of serving it were passed over."""
    text: Description | None = None
    max_rows: int | None = None
    """An engine's limit on a batch that Triton does not know as one. Our client splits at it."""

    def __post_init__(self) -> None:
        if any(size > self.max_batch for size in self.settings.preferred_batch_sizes):
            raise HotrowError(
                f"{self.name}: preferred_batch_sizes: found {self.settings.preferred_batch_sizes}, "
                f"expected sizes up to the batch limit of {self.max_batch}"
            )

    @property
    def tables_source(self) -> Path:
        return self.frozen_tables or self.source

    def served_config(self) -> HpsConfig:
        """The lookup gets its GPUs and processes from what also makes Triton's instance group."""
        settings = self.settings
        changes: dict[str, Any] = {
            "served_as": self.name,
            "freeze_sparse": self.frozen_tables is not None,
        }
        if self.gpus:
            # An engine's instances are threads of one process, and share its caches.
            processes = 1 if self.executor == "tensorrt_plan" else settings.instances
            changes |= {"deployed_device_list": self.gpus, "processes_per_gpu": processes}
        if settings.max_batch:
            changes["max_batch_size"] = settings.max_batch
        if settings.cache_fraction is not None:
            changes |= {"gpucacheper": settings.cache_fraction, "gpucache_bytes_per_table": None}
        if settings.placement:
            changes["placement"] = settings.placement
        return self.config.model_copy(update={"models": [self.model.model_copy(update=changes)]})

    def check_beside(self, others: Iterable["Deployment"]) -> None:
        """An engine finds its tables by bundle id alone, so it could take another name's."""
        for other in others:
            if (
                other.name != self.name
                and "tensorrt_plan" in (self.executor, other.executor)
                and self.bundle
                and other.bundle
                and self.bundle.manifest.id == other.bundle.manifest.id
            ):
                raise HotrowError(
                    f"{self.name}: found the same bundle served as {other.name}, expected a bundle "
                    "with an engine under one name only"
                )

    def explain(self) -> str:
        why = f" ({'; '.join(self.reasons)})" if self.reasons else ""
        return f"{self.name}: {self.describe()}{why}"

    def describe(self) -> str:
        what = self.executor + ("" if self.executor in ("tensorrt_plan", "tables") else " runtime")
        count = self.settings.instances
        where = f"GPUs {self.gpus}" if self.gpus else "the CPU"
        each = " on each" * bool(self.gpus)
        return f"{what} on {where}" + (f", {count} instances{each}" if count > 1 else "")


def _plan_batch_limit(bundle: Bundle, settings: ServingSettings, machine: Machine) -> int:
    """Fails, with the reason, unless Triton's own TensorRT backend can serve the bundle."""
    if why := machine.why_no_gpu():
        raise HotrowError(why)
    if (text := Description.of(bundle.folder)) and text.task == "generate":
        raise HotrowError("generation runs the graph in a loop")
    if not all(spec.shape for spec in (*bundle.manifest.inputs, *bundle.manifest.outputs)):
        raise HotrowError("Triton's TensorRT backend takes no scalars")
    record = read_trusted_engine(bundle)
    if settings.precision not in (None, record.precision):
        raise HotrowError(f"the engine is {record.precision}")
    if record.flavour != "tensorrt":
        raise HotrowError(f"Triton cannot load an engine from {record.flavour}")
    if why := machine.why_no_plans():
        raise HotrowError(why)
    return record.max_batch


def _choose_executor(
    bundle: Bundle, wishes: Wishes, settings: ServingSettings, machine: Machine
) -> tuple[Executor, bool, int, list[str]]:
    """Also whether it runs on GPUs, its batch limit, and why better ones were passed over."""
    runtime, reasons = wishes.runtime, []
    if runtime in ("auto", "tensorrt"):
        try:
            limit = _plan_batch_limit(bundle, settings, machine)
        except HotrowError as error:
            reasons.append(f"not tensorrt_plan: {error}")
        else:
            return "tensorrt_plan", True, min(limit, settings.max_batch or limit), []
    if runtime == "onnxruntime":
        no_gpu = "the onnxruntime runtime runs on the CPU"
    else:
        no_gpu = machine.why_no_gpu() if runtime == "tensorrt" else machine.why_torch_has_no_gpu()
    if no_gpu and (wishes.gpus or runtime == "tensorrt"):
        raise HotrowError(f"the options ask for a GPU, but {no_gpu}")
    if runtime == "tensorrt":
        read_trusted_engine(bundle)  # The Python backend trusts whatever it is given.
    if no_gpu and runtime != "torch" and settings.precision not in (None, "fp32"):
        raise HotrowError(
            f"the options or {bundle.folder}'s serving.json ask for a GPU, with precision "
            f"{settings.precision}, but {no_gpu}; pass --precision fp32"
        )
    if runtime == "auto":
        runtime = "onnxruntime" if no_gpu else "torch"
        reasons += [f"not torch: {no_gpu}"] if no_gpu else []
    return runtime, not no_gpu, settings.max_batch or bundle.config.max_batch_size, reasons


def deploy_bundle(bundle: Bundle, wishes: Wishes, machine: Machine) -> Deployment:
    bundle.check_stores_allowed()
    settings = ServingSettings.of(bundle).changed(**wishes.settings)
    signature = text.signature if (text := Description.of(bundle.folder)) else bundle.manifest
    executor, on_gpus, limit, reasons = _choose_executor(bundle, wishes, settings, machine)
    gpus = (wishes.gpus or bundle.config.deployed_device_list) if on_gpus else []
    # A tensor with only a batch axis would change rank for clients, so such models go unbatched.
    batched = signature.is_batched and all(
        len(spec.shape) > 1 for spec in (*signature.inputs, *signature.outputs)
    )
    max_batch = limit if batched and settings.max_batch != 0 else 0
    hides_limit = executor == "tensorrt_plan" and signature.is_batched and not max_batch
    return Deployment(
        settings.name or bundle.manifest.model,
        bundle.folder,
        executor,
        gpus,
        settings,
        max_batch,
        signature,
        HpsConfig.read(bundle.folder / CONFIG),
        bundle.config,
        bundle,
        reasons=reasons,
        text=text,
        max_rows=limit if hides_limit else None,
    )


def deploy_tables(path: Path, wishes: Wishes, machine: Machine) -> list[Deployment]:
    """One for each model of an HPS configuration, speaking the protocol of HPS's backend."""
    config, deployments = read_config(path).located(path), []
    settings = ServingSettings(format_version=1).changed(**wishes.settings)
    if (no_gpu := machine.why_no_gpu()) and wishes.gpus:
        raise HotrowError(f"the options ask for a GPU, but {no_gpu}")
    for model in config.models:
        gpus = [] if no_gpu or not model.gpucache else wishes.gpus or model.deployed_device_list
        deployment = Deployment(
            model.model,
            path.absolute(),
            "tables",
            gpus,
            settings,
            min(settings.max_batch or model.max_batch_size, 2**31 - 1),
            _TABLES_SIGNATURE,
            config,
            model,
            reasons=[no_gpu] if no_gpu else [],
        )
        deployments.append(deployment)
    return deployments
