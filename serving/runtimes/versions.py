"""Keeps each request to one version of a model, for the runtimes that are written in Python.

plugin/core/lookup/read_transaction.h explains how.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG, TABLES
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.releases import real_folder
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.plugin import _native
from hotrow.plugin.lookup import reloading
from hotrow.plugin.lookup.table import Table
from hotrow.serving.runtimes.preparing import WeightsWatcher

Weights = TypeVar("Weights")


class _Following(Generic[Weights]):
    """Follows the releases in one process, and for one copy of each table."""

    def __init__(
        self,
        bundle: Bundle,
        tables: Sequence[Table],
        first: Weights,
        load: Callable[[Bundle], Weights] | None,
    ) -> None:
        self.hosts, self.process = [table.host for table in tables], os.getpid()
        self.bundle, self.weights, self._load = bundle, {bundle.weights: first}, load
        # `hotrow serve` reloads a model that cannot take new weights as it runs.
        is_reloaded = any(table.config.served_as for table in tables)
        self.follower = _native.ReleaseFollower(
            str(bundle.folder / CONFIG),
            self.hosts,
            bundle.weights,
            load is not None,
            is_reloaded,
            bundle.draft is not None,
        )
        if load is not None:
            WeightsWatcher(bundle, self)
        elif is_reloaded and any(table.config.is_tiered for table in tables):
            # A tiered table's store has new rows at once, so requests would fail until the reload
            # had brought the weights that go with them.
            self._refusal = _native.StatusLock(str(real_folder(bundle.folder) / TABLES))
            self._refusal.post_refusal()

    def prepare(self, bundle: Bundle) -> None:
        assert self._load is not None
        if bundle.weights not in self.weights:
            self.weights[bundle.weights] = self._load(bundle)
        self.bundle = bundle
        for unused in self.weights.keys() - self.follower.offer(bundle.weights, ""):
            del self.weights[unused]

    def give_up(self, weights: str, reason: str) -> None:
        self.follower.offer(weights, reason)


class ModelVersions(Generic[Weights]):
    """`load` gives the weights of a later release. Without it, the model keeps its `first`."""

    def __init__(
        self,
        bundle: Bundle,
        tables: Sequence[Table],
        device: int | None,
        first: Weights,
        load: Callable[[Bundle], Weights] | None = None,
    ) -> None:
        self._tables, self._uses_gpu, self._load = tables, device is not None, load
        self._following = _Following(bundle, tables, first, load)
        self._restarting = threading.Lock()
        reloading.watch(self)

    def reload_if_stalled(self) -> None:
        """An idle model must not keep the old copy of a table, for which updates would wait."""
        with contextlib.suppress(HotrowError):  # A request meets the same error, and reports it.
            if self._following.process == os.getpid():
                self._current()

    def run(self, work: Callable[[Weights], Arrays]) -> Outputs:
        """Call `work` until all its lookups have seen the version of the weights that it got."""
        while (outputs := self._run_under(self._current(), work)) is None:
            pass
        return outputs

    def _run_under(
        self, following: _Following[Weights], work: Callable[[Weights], Arrays]
    ) -> Outputs | None:
        """Returns None if `following` has become outdated.

        The caller must then let go of it, since it holds back the tables that its successor shares.
        """
        transaction = _native.ReadTransaction(following.follower, self._uses_gpu)
        while True:
            weights = transaction.begin()
            try:
                arrays = work(following.weights[weights])
            except BaseException as error:
                # A mix of versions could be the cause of a failure.
                if transaction.finish() is not None or not isinstance(error, Exception):
                    raise
                continue
            version = transaction.finish()
            if self._is_outdated(following):  # Its lookups may have read another copy of a table.
                return None
            if version is not None:
                return Outputs.of(arrays, version)

    def _is_outdated(self, following: _Following[Weights]) -> bool:
        """A table that is stalled gives way to a fresh copy, and a fork leaves threads behind."""
        hosts = [table.host for table in self._tables]
        return following.hosts != hosts or following.process != os.getpid()

    def _current(self) -> _Following[Weights]:
        if self._is_outdated(self._following):
            with self._restarting:
                if self._is_outdated(old := self._following):
                    for table in self._tables:  # One fresh copy may be a release ahead of the rest.
                        table.reload_if_stalled()
                    bundle = old.bundle
                    weights = old.weights[bundle.weights]
                    self._following = _Following(bundle, self._tables, weights, self._load)
        return self._following
