"""Options that `serve`, `models`, `tune` and `deploy` share. Each overrides serving.json."""

from dataclasses import dataclass
from typing import Annotated, Literal

import typer

from hotrow.bundle.trust import Trust, granted
from hotrow.commands.options import TrustEngine, TrustStores
from hotrow.common.errors import HotrowError

_MOST = 2**31 - 1

Gpus = Annotated[
    str | None, typer.Option(metavar="0,1,2,3", help="By default, deployed_device_list.")
]
Instances = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Batches that run at once on each GPU; usually 4."),
]
ServedPrecision = Annotated[
    Literal["fp32", "fp16", "bf16", "fp8"] | None,
    typer.Option(help="By default an engine's own, and otherwise fp32."),
]
BatchLimit = Annotated[
    int | None, typer.Option(min=1, max=2**24, help="The most rows in one batch.")
]
QueueDelay = Annotated[
    int | None,
    typer.Option(min=0, max=_MOST, help="Microseconds that a request may wait for others."),
]
MaxQueue = Annotated[
    int | None,
    typer.Option(min=1, max=_MOST, help="Requests a model holds; more get 503. 1024 by default."),
]
MaxWait = Annotated[
    int | None,
    typer.Option(
        min=1, max=_MOST, help="A request that would wait longer gets 503; 2000 by default."
    ),
]
CacheShare = Annotated[
    float | None, typer.Option(min=0, max=1, help="The share of the rows that a GPU caches.")
]
Placement = Annotated[
    Literal["replicated", "partitioned"] | None,
    typer.Option(help="Whether GPUs each cache the same rows, or split the warm ones."),
]
FreezeSparse = Annotated[
    bool | None, typer.Option(help="New versions keep the tables that are being served.")
]


@dataclass(frozen=True)
class ModelOptions:
    """The keys of serving.json that can differ between the versions of a model."""

    instances: Instances = None
    precision: ServedPrecision = None
    max_batch: BatchLimit = None
    queue_delay_us: QueueDelay = None
    max_queue: MaxQueue = None
    max_wait_ms: MaxWait = None
    cache_fraction: CacheShare = None
    freeze_sparse: FreezeSparse = None


@dataclass(frozen=True)
class TrustOptions:
    trust_engine: TrustEngine = False
    trust_stores: TrustStores = False

    def granted(self) -> frozenset[Trust]:
        return granted(engine=self.trust_engine, stores=self.trust_stores)


def parse_gpus(text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    are_numbers = all(part.isdecimal() and int(part) <= _MOST for part in parts)
    if not are_numbers or len(set(map(int, parts))) < len(parts):
        raise HotrowError(f"--gpus: found {text!r}, expected distinct numbers such as 0,1,2,3")
    return [int(part) for part in parts]
