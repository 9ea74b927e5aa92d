"""engine.json, which records how a bundle's model.plan was built and what it accepts."""

import contextlib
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


def _pending_record(bundle: Bundle, checksum: str | None) -> EngineRecord | None:
    """Return the record of a build that was killed after it had replaced the plan.

    A build writes its record as NEXT_ENGINE, renames the plan, and then renames the record.
    """
    with contextlib.suppress(HotrowError):
        if (record := EngineRecord.read(bundle.folder / NEXT_ENGINE)).checksum == checksum:
            return record
    return None


def finish_interrupted_build(bundle: Bundle) -> None:
    """Complete a killed build's last step, or discard its record if it did not get that far."""
    plan, pending = bundle.folder / PLAN, bundle.folder / NEXT_ENGINE
    if pending.exists() and plan.is_file() and _pending_record(bundle, sha256_of(plan)):
        pending.replace(bundle.folder / ENGINE)
    pending.unlink(missing_ok=True)


def read_engine_record(bundle: Bundle) -> EngineRecord:
    """Fail unless the bundle has an engine that was built from it and has not changed since."""
    plan, remedy = bundle.folder / PLAN, "run `hotrow engine`"
    found = sha256_of(plan) if plan.is_file() else None
    record = _pending_record(bundle, found)
    if not found or not (record or (bundle.folder / ENGINE).is_file()):
        raise HotrowError(f"the bundle has no engine; {remedy}")
    record = record or EngineRecord.read(bundle.folder / ENGINE)
    if record.bundle_id != bundle.manifest.id:
        raise HotrowError(
            f"{plan}: found an engine for bundle {record.bundle_id}, "
            f"expected one for {bundle.manifest.id}; {remedy}"
        )
    if found != record.checksum:
        raise HotrowError(f"{plan}: found checksum {found}, expected {record.checksum}; {remedy}")
    return record
