"""What `hotrow serve` does while Triton runs: watch it, and take orders from `hotrow models`."""

import logging
from pathlib import Path
from typing import NoReturn

from hotrow.bundle.bundle import Bundle
from hotrow.client.transports.base import Json
from hotrow.common.errors import HotrowError
from hotrow.serving.triton.repository.deployment import Deployment, deploy_bundle, deploy_tables
from hotrow.serving.triton.server.control import Listener
from hotrow.serving.triton.server.serve import Server

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 0.2


class Supervisor:
    def __init__(self, server: Server) -> None:
        self._server, self._models = server, server.models

    def run(self, listener: Listener) -> NoReturn:
        """Ends with an error if Triton does."""
        while True:
            self._server.triton.check_running()
            listener.answer_one(self._perform, _ROUND_SECONDS)

    def _perform(self, request: Json) -> str:
        if request["action"] == "load":
            result = "\n".join(map(self._load, self._deployments(request)))
        elif request["action"] == "rollback":
            name = self._named(request)
            result = self._describe(name, self._models.rollback(name))
        else:
            self._models.unload(name := self._named(request))
            result = f"{name}: unloaded"
        logger.info(result)
        return result

    def _named(self, request: Json) -> str:
        names = sorted(self._models.deployments)
        if request["name"] is None and len(names) != 1:
            raise HotrowError(f"found models {names}, expected exactly one, or the name of one")
        return str(request["name"] or names[0])

    def _deployments(self, request: Json) -> list[Deployment]:
        wishes, name = self._server.wishes.with_settings(**request["settings"]), request["name"]
        if request["bundle"]:
            bundle = Bundle.open(request["bundle"], request["trust"])
            bundle.verify_checksums()
            return [deploy_bundle(bundle, wishes.with_settings(name=name), self._server.machine)]
        path = Path(request["hps_config"])
        found = deploy_tables(path, wishes, self._server.machine)
        if name not in (None, *(each.name for each in found)):
            raise HotrowError(f"{path}: found models {[d.name for d in found]}, expected {name!r}")
        return [each for each in found if name in (None, each.name)]

    def _load(self, deployment: Deployment) -> str:
        version = self._models.load(deployment)
        return f"{self._describe(deployment.name, version)}\n{deployment.explain()}"

    def _describe(self, name: str, version: int) -> str:
        return f"{name}: version {version} serves {self._models.deployments[name].source}"
