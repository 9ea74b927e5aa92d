"""Notices when part of a running server has failed, and replaces it."""

import logging
import time

from hotrow.common.errors import HotrowError
from hotrow.plugin.stores.watch import store_problem
from hotrow.serving.triton.server.lifecycle import Models
from hotrow.serving.triton.server.process import Triton, TritonFailedError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 10


class HealthMonitor:
    """The gate makes Triton unready as soon as a stub or a GPU is lost. This class repairs that.

    A store is replaced by its own watcher. Here, its models are only marked unready meanwhile.
    """

    def __init__(self, triton: Triton, models: Models) -> None:
        self._triton, self._models = triton, models
        self._unready: set[str] = set()
        self._next_attempt: dict[str, float] = {}

    def check(self) -> None:
        """Raises if the server cannot go on."""
        try:
            broken_models = self._triton.broken_models()
            self._follow_stores()
        except TritonFailedError as failure:
            self._restart(failure)
            return
        for name in self._models.deployments:
            if name in broken_models:
                self._reload(name, "one of its processes has died or stopped answering")
            elif reason := self._models.needs_reload(name):
                self._reload(name, reason)

    def _restart(self, failure: TritonFailedError) -> None:
        for name in self._models.deployments:
            try:
                self._models.check_unchanged(name)
            except HotrowError as error:
                raise HotrowError(f"{failure}\nIt cannot be started again: {error}") from None
        logger.error("%s\nStarting Triton again.", failure)
        self._triton.restart()
        self._unready.clear()
        logger.info("Triton is ready again")

    def _follow_stores(self) -> None:
        problems = {}
        for name in self._models.deployments:
            for table in self._models.tables_of(name):
                if problem := store_problem(table.config):
                    problems[name] = problem
        for name in problems.keys() - self._unready:
            logger.warning("%s is not ready: %s", name, problems[name])
            self._triton.mark_ready(name, False)
        for name in self._unready - problems.keys():
            logger.info("%s: its store answers again", name)
            self._triton.mark_ready(name, True)
        self._unready = set(problems)

    def _reload(self, name: str, reason: str) -> None:
        if time.monotonic() < self._next_attempt.get(name, 0):
            return
        logger.warning("loading %s again: %s", name, reason)
        try:
            logger.info("%s: version %d serves", name, self._models.reload(name))
        except (HotrowError, OSError) as error:
            logger.error("cannot load %s again: %s", name, error)
            self._next_attempt[name] = time.monotonic() + _RETRY_SECONDS
