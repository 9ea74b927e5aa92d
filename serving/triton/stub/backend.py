"""A bundle in Triton's Python backend, which serves those that libtriton_hotrow.so cannot.

Only Triton's stub can import this.
"""

import os
from pathlib import Path
from typing import Any, ClassVar

from hotrow.plugin.lookup.staging import stay_on_device
from hotrow.serving.system.environment import TABLE_OWNER_VARIABLE, prepended
from hotrow.serving.triton.stub.base import Backend
from hotrow.serving.triton.stub.metrics import TableMetrics
from hotrow.serving.triton.stub.models import BundleModel


class TritonPythonModel(Backend):
    bundle_model: ClassVar[type[BundleModel]] = BundleModel
    _model: BundleModel

    def open(self, arguments: dict[str, str], config: dict[str, Any], view: Path) -> None:
        # Tables come from `hotrow serve` if it runs, and otherwise from Triton's other stubs.
        os.environ.update(prepended(TABLE_OWNER_VARIABLE, os.getppid()))
        parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
        on_gpu = arguments["model_instance_kind"] == "GPU"
        device = int(arguments["model_instance_device_id"]) if on_gpu else None
        stay_on_device(device)
        self._model = self.bundle_model(view, device, parameters)
        self._model.warm_up(config["max_batch_size"] or self._model.bundle.config.max_batch_size)
        labels = {
            "model": arguments["model_name"],
            "version": arguments["model_version"],
            # Not "instance", which Prometheus keeps for the address that it scraped.
            "model_instance": arguments["model_instance_name"],
        }
        self._metrics = TableMetrics(labels, self._model.tables, device)

    def finalize(self) -> None:
        self._metrics.close()
        # The stub exits without collecting objects, and a cache saves its hot keys as it goes.
        del self._metrics, self._model
