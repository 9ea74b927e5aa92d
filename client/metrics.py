"""Reads a server's metrics port, and adds up its series."""

import http.client
import math
import urllib.request
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from hotrow.client.transports.base import Endpoint, UnavailableError

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Histogram:
    counts: dict[float, float]
    """For each upper bound, in ascending order, how many values are at most that."""
    total: float

    @property
    def count(self) -> int:
        return int(self.counts.get(math.inf, 0))

    def quantile(self, share: float) -> float:
        """Interpolate within a bucket, as Prometheus's histogram_quantile does."""
        rank, lower, below = share * self.count, min(0.0, *self.counts), 0.0
        for upper, count in self.counts.items():
            if count >= rank and upper < math.inf:
                return lower + (upper - lower) * (rank - below) / (count - below)
            if upper < math.inf:
                lower, below = upper, count
        return lower


@dataclass(frozen=True)
class Series:
    """Some of the samples of one scrape."""

    samples: list[Sample]

    @classmethod
    def scrape(cls, endpoint: Endpoint) -> Self:
        host = f"[{endpoint.host.strip('[]')}]" if ":" in endpoint.host else endpoint.host
        path = f"{endpoint.prefix.removesuffix('/metrics')}/metrics"
        url = f"{'https' if endpoint.tls else 'http'}://{host}:{endpoint.port}{path}"
        # Like the client's own connections, this one ignores the environment's proxies.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url, timeout=_TIMEOUT_SECONDS) as reply:
                families = text_string_to_metric_families(reply.read().decode())
                return cls([sample for family in families for sample in family.samples])
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UnavailableError(f"cannot read the metrics at {url}: {error}") from None

    def where(self, **labels: str) -> Self:
        return type(self)([s for s in self.samples if labels.items() <= s.labels.items()])

    def split_by(self, label: str) -> dict[str, Self]:
        names = {sample.labels[label] for sample in self.samples if label in sample.labels}
        return {name: self.where(**{label: name}) for name in sorted(names)}

    def values(self, name: str) -> list[float]:
        """One for each GPU or process that reports it."""
        # The parser adds _total to the name of a counter that lacks it, as Triton's own do.
        return [sample.value for sample in self.samples if sample.name in (name, f"{name}_total")]

    def total(self, name: str) -> int | None:
        return int(sum(values)) if (values := self.values(name)) else None

    def histogram(self, name: str) -> Histogram:
        counts: dict[float, float] = defaultdict(float)
        for sample in self.samples:
            if sample.name == f"{name}_bucket":
                counts[float(sample.labels["le"])] += sample.value
        return Histogram(dict(sorted(counts.items())), sum(self.values(f"{name}_sum")))
