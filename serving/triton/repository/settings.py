"""serving.json: how a bundle is best served. `hotrow tune` writes it, and flags override it."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field

from hotrow.bundle.bundle import MAX_BATCH, Bundle
from hotrow.bundle.file_names import SERVING
from hotrow.common.document import Document
from hotrow.hps_config.config import Name
from hotrow.serving.runtimes.base import Precision

_Positive = Annotated[int, Field(ge=1, lt=2**31)]
_Natural = Annotated[int, Field(ge=0, lt=2**31)]


class ServingSettings(Document):
    """Every key but the version is optional. docs/serving.md says what each does."""

    NEWEST_VERSION: ClassVar[int] = 1
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1]
    name: Name | None = None
    """What Triton calls the model. By default the manifest's name."""
    version: _Positive = 1
    """The number of the first version that is served."""
    precision: Precision | None = None
    """By default an engine's own, and otherwise fp32."""
    instances: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many batches run at once on each GPU. The default depends on the backend."""
    max_batch: Annotated[int, Field(ge=0, le=MAX_BATCH)] | None = None
    """Triton's max_batch_size, where 0 declares no batch axis. By default the bundle's own."""
    dynamic_batching: bool = True
    queue_delay_us: _Natural = 0
    preferred_batch_sizes: list[_Positive] = Field(default_factory=list)
    max_queue: _Positive = 1024
    max_wait_ms: _Positive = 2000
    cache_fraction: Annotated[float, Field(ge=0, le=1)] | None = None
    """In place of the cache sizes in hps.json."""
    placement: Literal["replicated", "partitioned"] | None = None
    freeze_sparse: bool | None = None
    """These two also take the place of hps.json's."""

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        path = bundle.folder / SERVING
        return cls.read(path) if path.exists() else cls(format_version=1)

    def changed(self, **values: Any) -> Self:
        """A copy with these values, of which None leaves a key as it is."""
        given = {key: value for key, value in values.items() if value is not None}
        return self.parse(json.dumps(self.model_dump(exclude_unset=True) | given), "options")
