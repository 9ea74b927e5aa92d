"""engine.json: what a bundle's model.plan was built with and for."""

from typing import ClassVar, Literal

from hotrow.common.errors import HotrowError
from hotrow.hps_config.bundle import ENGINE, PLAN, Bundle, sha256_of
from hotrow.hps_config.config import Count
from hotrow.hps_config.document import Document
from hotrow.serving.engine.library import Flavour


class EngineRecord(Document):
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1]
    bundle_id: str
    flavour: Flavour
    version: str
    max_batch: Count
    checksum: str


def read_engine_record(bundle: Bundle) -> EngineRecord:
    """Fails unless the bundle has an engine, built from it and unchanged since."""
    plan, remedy = bundle.folder / PLAN, "run `hotrow engine`"
    if not plan.is_file() or not (bundle.folder / ENGINE).is_file():
        raise HotrowError(f"the bundle has no engine; {remedy}")
    record = EngineRecord.read(bundle.folder / ENGINE)
    if record.bundle_id != bundle.manifest.id:
        raise HotrowError(
            f"{plan}: found an engine for bundle {record.bundle_id}, "
            f"expected one for {bundle.manifest.id}; {remedy}"
        )
    if (found := sha256_of(plan)) != record.checksum:
        raise HotrowError(f"{plan}: found checksum {found}, expected {record.checksum}; {remedy}")
    return record
