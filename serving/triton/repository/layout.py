"""A Triton model repository, with what its models read.

models/NAME/config.pbtxt    names the one version to serve
models/NAME/N/              the program for libtriton_hotrow.so, or model.py, or model.plan
models/NAME.N.STEP/         the steps of an ensemble
views/NAME/N/               a view: links to a bundle's files, and the hps.json that is served
bundles/NAME                a link to the view being served, where an engine's plugin looks
backends/                   our backend, beside those of the Triton that is used
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hotrow.bundle.file_names import CONFIG, PLAN
from hotrow.common.triton_protocol import METRICS_PORT_PARAMETER
from hotrow.serving.engine.record import plan_path
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.model_config import model_config
from hotrow.serving.triton.repository.programs import program_of

MODEL_CONFIG = "config.pbtxt"
OWN_NAMES = ("models", "views", "bundles", "backends")

# The stub ignores PYTHONPATH, through which hotrow itself may have been found.
_MODEL_PY = """\
import os
import sys

sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(":"))

from {module} import TritonPythonModel
"""


def write_view(deployment: Deployment, folder: Path) -> None:
    folder.mkdir(parents=True)
    deployment.served_config().write(folder / CONFIG)
    for entry in deployment.source.iterdir() if deployment.bundle else ():
        if entry.name != CONFIG:
            (folder / entry.name).symlink_to(entry)


def write_version(deployment: Deployment, folder: Path) -> None:
    folder.mkdir(parents=True)
    if deployment.executor == "tensorrt_plan":
        assert deployment.bundle
        shutil.copyfile(plan_path(deployment.bundle), folder / PLAN)
    elif deployment.is_native:
        program_of(deployment).write(folder)
    else:
        (folder / "model.py").write_text(_MODEL_PY.format(module=deployment.python_module))


def write_models(
    deployment: Deployment,
    version: int,
    models: Path,
    view: Path,
    parameters: Mapping[str, str] | None = None,
) -> None:
    """Write all of a version but its own config.pbtxt. `view` is relative to a model's folder."""
    if not (steps := deployment.steps(version)):
        write_version(deployment, models / deployment.name / str(version))
    for step in steps:
        write_version(step, models / step.name / str(version))
        text = model_config(step, version, view, parameters)
        (models / step.name / MODEL_CONFIG).write_text(text, encoding="utf-8")


@dataclass(frozen=True)
class Repository:
    root: Path
    metrics_port: int | None = None

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def bundles(self) -> Path:
        return self.root / "bundles"

    @classmethod
    def create(cls, root: Path, metrics_port: int | None = None) -> Self:
        repository = cls(root, metrics_port)
        repository.models.mkdir(parents=True)
        repository.bundles.mkdir()
        return repository

    def view(self, name: str, version: int) -> Path:
        return self.root / "views" / name / str(version)

    def add(self, deployment: Deployment, version: int) -> None:
        model, view = self.models / deployment.name, self.view(deployment.name, version)
        write_view(deployment, view)
        write_models(deployment, version, self.models, Path(os.path.relpath(view, model)))
        if deployment.ensemble:
            deployment.ensemble.write_files(model / str(version))
        self.point_at(deployment, version)

    def point_at(self, deployment: Deployment, version: int) -> None:
        """Make this the version that Triton loads next."""
        model, view = self.models / deployment.name, self.view(deployment.name, version)
        port = {METRICS_PORT_PARAMETER: str(self.metrics_port)} if self.metrics_port else {}
        text = model_config(deployment, version, Path(os.path.relpath(view, model)), port)
        (model / MODEL_CONFIG).write_text(text, encoding="utf-8")
        (self.bundles / deployment.name).unlink(missing_ok=True)
        (self.bundles / deployment.name).symlink_to(os.path.relpath(view, self.bundles))

    def remove_version(self, name: str, version: int) -> None:
        """The view stays, as later versions may reload tables or restart a store from it."""
        for folder in (self.models / name / str(version), *self.models.glob(f"{name}.{version}.*")):
            shutil.rmtree(folder, ignore_errors=True)

    def remove_model(self, name: str) -> None:
        shutil.rmtree(self.models / name, ignore_errors=True)
        (self.bundles / name).unlink(missing_ok=True)
