"""A deployment: one model, with all the decisions about how Triton will serve it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays, Signature
from hotrow.common.errors import HotrowError
from hotrow.hps_config.config import HpsConfig, ModelConfig
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.triton.repository.settings import ServingSettings

Executor = Literal["tensorrt_plan", "tensorrt", "torch", "onnxruntime", "tables", "python"]
"""Triton's own TensorRT backend, one of our runtimes, the bare tables, or an ensemble's step that
is plain Python."""
# With this many streams, one batch's copies and small kernels fill the gaps in another's.
_WORKERS = 4


class Ensemble(Protocol):
    """The steps that a kind of model needs around its graph, such as a text model's tokeniser."""

    @property
    def signature(self) -> Signature:
        """The inputs and outputs that callers see."""

    @property
    def why_no_plan(self) -> str:
        """Why Triton's TensorRT backend cannot run the graph's step, or nothing."""

    def sample_inputs(self, data: Path | None = None) -> Arrays:
        """Return rows to send to the ensemble: the first ones of `data`, or built-in ones."""

    def steps(self, deployment: "Deployment", version: int) -> list["Deployment"]:
        """One Triton model for each step, named MODEL.VERSION.STEP."""

    def write_files(self, folder: Path) -> None:
        """Write what the steps need into the folder of the ensemble's version."""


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
    """Triton's max_batch_size, which is 0 if requests cannot be joined along their first axis."""
    signature: Signature
    config: HpsConfig
    model: ModelConfig
    bundle: Bundle | None = None
    frozen_tables: Path | None = None
    """An earlier version's source, whose tables stay in service in place of this one's."""
    reasons: Sequence[str] = ()
    """Why faster ways of serving the model were passed over."""
    max_rows: int | None = None
    """An engine's row limit where `max_batch` is 0. Our client splits its calls at this size."""
    engine: EngineRecord | None = None
    """If TensorRT runs the model, how its engine was built."""
    ensemble: Ensemble | None = None
    is_native: bool = False
    """Whether libtriton_hotrow.so serves it. If not, one of Triton's own backends does."""
    python_module: str = "hotrow.serving.triton.stub.backend"
    """The module whose TritonPythonModel the Python backend runs."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """Further parameters for config.pbtxt."""
    ensemble_names: Mapping[str, str] = field(default_factory=dict)
    """For a step: the ensemble's name for each tensor that the step calls something else."""

    def __post_init__(self) -> None:
        if any(size > self.max_batch for size in self.settings.preferred_batch_sizes):
            raise HotrowError(
                f"{self.name}: preferred_batch_sizes: found {self.settings.preferred_batch_sizes}, "
                f"expected sizes up to the batch limit of {self.max_batch}"
            )

    @property
    def instances(self) -> int:
        """How many batches run at once on each GPU, or on the CPU."""
        if self.settings.instances or not self.is_native:
            return self.settings.instances or 1
        return _WORKERS if self.gpus else min(_WORKERS, len(os.sched_getaffinity(0)))

    @property
    def uses_python_backend(self) -> bool:
        return not self.is_native and self.executor != "tensorrt_plan"

    @property
    def tables_source(self) -> Path:
        return self.frozen_tables or self.source

    def steps(self, version: int) -> list["Deployment"]:
        """The models behind an ensemble. Any other model has none."""
        return self.ensemble.steps(self, version) if self.ensemble else []

    def with_tables_of(self, earlier: Self) -> Self:
        """This deployment, but keeping the tables that `earlier` serves."""
        own, kept = _describe_tables(self.model), _describe_tables(earlier.model)
        if own != kept:
            raise HotrowError(
                f"{self.source}: freeze_sparse keeps the tables {kept}, but this model needs {own}"
            )
        return dataclasses.replace(self, frozen_tables=earlier.tables_source)

    def served_config(self) -> HpsConfig:
        """The HPS configuration, with the same GPUs and instances as Triton's instance group."""
        settings = self.settings
        changes: dict[str, Any] = {
            "served_as": self.name,
            "freeze_sparse": self.frozen_tables is not None,
        }
        if self.gpus:
            # Only the Python backend's instances are processes, which cannot share a cache.
            processes = self.instances if self.uses_python_backend else 1
            changes |= {"deployed_device_list": self.gpus, "processes_per_gpu": processes}
        if settings.max_batch:
            changes["max_batch_size"] = settings.max_batch
        if settings.cache_fraction is not None:
            changes |= {"gpucacheper": settings.cache_fraction, "gpucache_bytes_per_table": None}
        if settings.placement:
            changes["placement"] = settings.placement
        return self.config.model_copy(update={"models": [self.model.model_copy(update=changes)]})

    def check_beside(self, others: Iterable["Deployment"]) -> None:
        """An engine finds its tables by bundle id alone, so it could take another model's."""
        for other in others:
            if (
                other.name != self.name
                and "tensorrt_plan" in (self.executor, other.executor)
                and self.bundle
                and other.bundle
                and self.bundle.manifest.id == other.bundle.manifest.id
            ):
                raise HotrowError(
                    f"{self.name}: the same bundle is already served as {other.name}, and a bundle "
                    "with an engine can be served under one name only"
                )

    def explain(self) -> str:
        """How the model is served, and why not in a faster way."""
        if not self.reasons:
            return f"{self.name}: {self.describe()}"
        return f"{self.name}: {self.describe()} ({'; '.join(self.reasons)})"

    def describe(self) -> str:
        text: str = self.executor
        if self.executor not in ("tensorrt_plan", "tables"):
            text += " runtime"
        text += f" on GPUs {self.gpus}" if self.gpus else " on the CPU"
        if self.uses_python_backend:
            text += ", in the Python backend"
        if (self.settings.instances or 1) > 1:
            text += f", {self.instances} instances"
            if self.gpus:
                text += " on each"
        return text


def _describe_tables(model: ModelConfig) -> list[str]:
    return [
        f"{model.table_name(table_id)} of width {width} and default {model.default_value(table_id)}"
        for table_id, width in enumerate(model.embedding_vecsize_per_table)
    ]
