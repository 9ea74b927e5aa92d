"""engine.json, which records how a bundle's model.plan was built and what it accepts."""

import contextlib
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import ENGINE, NEXT_ENGINE, PLAN
from hotrow.bundle.integrity import sha256_of
from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.passes.precision import Precision
from hotrow.hps_config.fields import Count
from hotrow.serving.engine.library import Flavour
from hotrow.serving.engine.profile import Shapes
from hotrow.serving.system.gpus import Gpu


class EngineRecord(Document):
    NEWEST_VERSION: ClassVar[int] = 2

    format_version: Literal[1, 2]
    bundle_id: str
    """An engine holds the dense weights, so this is the bundle's `id_with_weights`."""
    flavour: Flavour
    version: str
    max_batch: Count
    checksum: str
    precision: Precision = "fp32"
    shapes: dict[str, Shapes] = Field(default_factory=dict)
    """The profile of each input that has a free axis. Version 1 did not record these."""
    values: dict[str, Shapes] = Field(default_factory=dict)
    """The range of each input whose value is a size, such as the k of a top-k."""
    gpu: Gpu | None = None
    """This is None under TensorRT-RTX, which compiles an engine for the GPU that loads it."""

    @property
    def target(self) -> str:
        if self.flavour == "tensorrt-rtx":
            return "any GPU that TensorRT-RTX supports"
        return str(self.gpu or "an unrecorded GPU")


def plan_path(bundle: Bundle) -> Path:
    """Where the bundle's engine is, if it has one.

    `hotrow engine` writes it at the top of the bundle. A release keeps one beside its weights,
    which counts unless the one at the top was built for the same weights.
    """
    own, released = bundle.folder / PLAN, bundle.weights_folder / PLAN
    if own == released or not released.exists():
        return own
    with contextlib.suppress(HotrowError):
        if EngineRecord.read(own.with_name(ENGINE)).bundle_id == bundle.id_with_weights:
            return own
    return released


def _pending_record(folder: Path, checksum: str | None) -> EngineRecord | None:
    """Return the record of a build that was killed after it had replaced the plan.

    A build writes its record as NEXT_ENGINE, renames the plan, and then renames the record.
    """
    with contextlib.suppress(HotrowError):
        if (record := EngineRecord.read(folder / NEXT_ENGINE)).checksum == checksum:
            return record
    return None


def finish_interrupted_build(folder: Path) -> None:
    """Complete a killed build's last step, or discard its record if it did not get that far."""
    plan, pending = folder / PLAN, folder / NEXT_ENGINE
    if pending.exists() and plan.is_file() and _pending_record(folder, sha256_of(plan)):
        pending.replace(folder / ENGINE)
    pending.unlink(missing_ok=True)


def read_engine_record(bundle: Bundle) -> EngineRecord:
    """Fail unless the bundle has an engine that was built from it and has not changed since."""
    plan, remedy = plan_path(bundle), "run `hotrow engine`"
    found = sha256_of(plan) if plan.is_file() else None
    record = _pending_record(plan.parent, found)
    if not found or not (record or plan.with_name(ENGINE).is_file()):
        raise HotrowError(f"the bundle has no engine; {remedy}")
    record = record or EngineRecord.read(plan.with_name(ENGINE))
    if not record.bundle_id.startswith(bundle.manifest.id):
        raise HotrowError(
            f"{plan}: found an engine for bundle {record.bundle_id}, "
            f"expected one for {bundle.manifest.id}; {remedy}"
        )
    if record.bundle_id != bundle.id_with_weights:
        raise HotrowError(f"{plan}: found an engine with other weights than the latest; {remedy}")
    if found != record.checksum:
        raise HotrowError(f"{plan}: found checksum {found}, expected {record.checksum}; {remedy}")
    return record
