"""The main loop of `hotrow serve`: it keeps the server well, and obeys `hotrow models`."""

import logging
from pathlib import Path
from typing import NoReturn

from hotrow.bundle.bundle import Bundle
from hotrow.common.errors import HotrowError
from hotrow.common.triton_protocol import Json
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.planning import deploy_bundle, deploy_tables
from hotrow.serving.triton.server.control import Listener
from hotrow.serving.triton.server.health import HealthMonitor
from hotrow.serving.triton.server.lifecycle import Loaded
from hotrow.serving.triton.server.serve import Server

logger = logging.getLogger(__name__)

_HEALTH_CHECK_SECONDS = 0.2


class Supervisor:
    def __init__(self, server: Server) -> None:
        self._server, self._models = server, server.models

    def run(self, listener: Listener) -> NoReturn:
        """Runs until it is interrupted, or until the server cannot go on."""
        health = HealthMonitor(self._server.triton, self._models)
        while True:
            health.check()
            listener.answer_one(self._perform, _HEALTH_CHECK_SECONDS)

    def _perform(self, request: Json) -> str:
        if request["action"] == "load":
            discards = bool(request.get("discard_updates"))
            result = "\n".join(self._load(each, discards) for each in self._deployments(request))
        elif request["action"] == "rollback":
            name = self._model_name(request)
            result = self._describe(name, self._models.rollback(name))
        else:
            name = self._model_name(request)
            self._models.unload(name)
            result = f"{name}: unloaded"
        logger.info(result)
        return result

    def _model_name(self, request: Json) -> str:
        names = sorted(self._models.deployments)
        if request["name"] is None and len(names) != 1:
            raise HotrowError(f"the server has the models {names}; name one of them")
        return str(request["name"] or names[0])

    def _deployments(self, request: Json) -> list[Deployment]:
        name, capabilities = request["name"], self._server.capabilities
        overrides = self._server.overrides.with_settings(**request["settings"])
        if request["bundle"]:
            bundle = Bundle.open(request["bundle"], request["trust"])
            bundle.verify_checksums()
            return [deploy_bundle(bundle, overrides.with_settings(name=name), capabilities)]
        path = Path(request["hps_config"])
        found = deploy_tables(path, overrides, capabilities)
        if name is None:
            return found
        if not (named := [each for each in found if each.name == name]):
            raise HotrowError(f"{path}: has no model {name!r}, only {[d.name for d in found]}")
        return named

    def _load(self, deployment: Deployment, discard_updates: bool) -> str:
        loaded = self._models.load(deployment, discard_updates)
        return f"{self._describe(deployment.name, loaded)}\n{deployment.explain()}"

    def _describe(self, name: str, loaded: Loaded) -> str:
        lines = [f"{name}: version {loaded.number} serves {self._models.deployments[name].source}"]
        return "\n".join([*lines, *(f"warning: {each}" for each in loaded.dropped)])
