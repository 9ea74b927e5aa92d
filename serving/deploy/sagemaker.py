"""Writes a model.tar.gz for SageMaker's Triton image, and a script that runs an endpoint on it."""

import importlib.util
import json
import logging
import os
import re
import shutil
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG, REPORT, TRAINING
from hotrow.common.errors import HotrowError, require, warn
from hotrow.common.progress import progress
from hotrow.common.triton_protocol import TRITON_TYPES
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.plugin import _native
from hotrow.serving.deploy.files import fill, writing_deployment
from hotrow.serving.deploy.instance_types import instance_type_for
from hotrow.serving.deploy.packing import BACKEND_NEEDS, package_files
from hotrow.serving.system.environment import BUNDLES_VARIABLE
from hotrow.serving.triton.activation import SITE_PACKAGES, write_activation
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.layout import MODEL_CONFIG, write_models
from hotrow.serving.triton.repository.model_config import model_config
from hotrow.serving.triton.repository.planning import Capabilities, ServeOverrides, deploy_bundle
from hotrow.serving.triton.server.launch import preloaded_libraries
from hotrow.serving.triton.strings_environment import (
    STRINGS_ENVIRONMENT,
    ensure_numpy_1,
    write_strings_environment,
)

logger = logging.getLogger(__name__)

ARCHIVE, SCRIPT, REQUEST = "model.tar.gz", "endpoint.py", "request.json"
_UNPACKED_AT = Path("/opt/ml/model")
_VIEW, _ENVIRONMENT = Path("bundle"), Path("environment")
_IMAGES_PYTHON = "3.12"
# The stub takes the environment's python3 for its own interpreter, and compiling runs that in a
# child process. So it must lead to the image's Python, which gets the packages from PYTHONPATH.
_LAUNCHER = f'#!/bin/sh\nexec python{sysconfig.get_python_version()} "$@"\n'


def _why_no_gpu() -> str:
    return "" if _native.cuda_version() else "this hotrow was built without CUDA"


def _why_torch_has_no_gpu() -> str:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed"
    return _why_no_gpu() if require("torch", "torch").version.cuda else "this PyTorch has no CUDA"


def _bundle_files(bundle: Path) -> Iterator[Path]:
    """Yield the files to pack as they are.

    hps.json is packed without its password. Its backups and hidden files, such as .env, stay out,
    because they may hold one too.
    """
    for entry in sorted(bundle.iterdir()):
        if entry.name.startswith(".") or CONFIG in entry.name or entry.name in (REPORT, TRAINING):
            continue
        if entry.is_file():
            yield entry
        for folder, _, names in os.walk(entry, followlinks=True):
            yield from (Path(folder, name) for name in names if name != TRAINING)


def _contents(deployment: Deployment, scratch: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file with its path in the archive. Generated files are written to `scratch`."""
    version, own = deployment.settings.version, Path(deployment.name)
    needs: list[str] = []
    # An ensemble's steps are sibling models, so paths go through the repository's root.
    beside, parameters = ".." / own, {}
    deployment.served_config().write(scratch / own / _VIEW / CONFIG)
    if deployment.executor != "tensorrt_plan":
        write_activation(scratch / own / _ENVIRONMENT)
        parameters["EXECUTION_ENV_PATH"] = f"$$TRITON_MODEL_DIRECTORY/{beside / _ENVIRONMENT}"
        needs += BACKEND_NEEDS
    if deployment.executor == "torch":
        needs.append("torch")
        (scratch / own / _ENVIRONMENT / "bin" / "python3").write_text(_LAUNCHER)
    write_models(deployment, version, scratch, beside / _VIEW, parameters)
    text = model_config(deployment, version, beside / _VIEW, parameters)
    (scratch / own / MODEL_CONFIG).write_text(text, encoding="utf-8")
    if deployment.ensemble:
        strings = scratch / own / str(version) / STRINGS_ENVIRONMENT
        others = os.path.relpath(
            scratch / own / _ENVIRONMENT / SITE_PACKAGES, strings / SITE_PACKAGES
        )
        write_strings_environment(strings, [others])
        shutil.copytree(ensure_numpy_1(), strings / SITE_PACKAGES, dirs_exist_ok=True)
        needs += ["pydantic", "rich", "tokenizers"]
    yield from ((path, path.relative_to(scratch)) for path in scratch.rglob("*") if path.is_file())
    yield from ((path, own / _ENVIRONMENT / place) for path, place in package_files(needs))
    for path in _bundle_files(deployment.source):
        yield path, own / _VIEW / path.relative_to(deployment.source)


def _write_archive(deployment: Deployment, path: Path) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="hotrow-") as scratch,
        # Tables hardly compress, so more effort would only take longer.
        tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive,
        progress(f"pack {ARCHIVE}") as report,
    ):
        contents = list(_contents(deployment, Path(scratch)))
        total = sum(source.stat().st_size for source, _ in contents)
        for source, place in contents:
            archive.add(source, place)
            report(min(archive.offset, total), total)


def _variables(deployment: Deployment) -> dict[str, str]:
    model = _UNPACKED_AT / deployment.name
    plugin = model / _ENVIRONMENT / SITE_PACKAGES / "hotrow" / "plugin"
    return {
        "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": deployment.name,
        "SAGEMAKER_TRITON_LOG_VERBOSE": "false",
        "SAGEMAKER_TRITON_ADDITIONAL_ARGS": "--disable-auto-complete-config",
        "LD_PRELOAD": ":".join(str(plugin / library.name) for library in preloaded_libraries()),
        BUNDLES_VARIABLE: str(model / _VIEW),
    }


def _sample_request(bundle: Bundle, deployment: Deployment) -> str:
    if deployment.ensemble:
        inputs = {name: rows[:1] for name, rows in deployment.ensemble.sample_inputs().items()}
    else:
        inputs = draw_inputs(bundle, rows=1)
    tensors = [
        {
            "name": name,
            "datatype": TRITON_TYPES[array.dtype],
            "shape": list(array.shape) or [1],
            "data": array.ravel().tolist(),
        }
        for name, array in inputs.items()
    ]
    return json.dumps({"inputs": tensors}) + "\n"


def write_sagemaker(bundle: Bundle, overrides: ServeOverrides, out: Path) -> None:
    """The packages installed here are packed, so they decide whether the endpoint uses a GPU."""
    deployment = deploy_bundle(bundle, overrides, Capabilities(_why_no_gpu, _why_torch_has_no_gpu))
    if deployment.executor == "tensorrt":
        raise HotrowError(f"cannot pack the tensorrt runtime ({'; '.join(deployment.reasons)})")
    if bundle.stores:
        raise HotrowError(
            f"{bundle.folder / CONFIG}: names an outside store, but SageMaker's image cannot run "
            "`hotrow store`; use `hotrow deploy kubernetes`"
        )
    logger.info(deployment.explain())
    python = sysconfig.get_python_version()
    if (deployment.ensemble or deployment.executor != "tensorrt_plan") and python != _IMAGES_PYTHON:
        warn(
            f"the packed environment needs an image with Python {python}, and Triton's have had "
            f"{_IMAGES_PYTHON} since 24.11; for those, run this under Python {_IMAGES_PYTHON}"
        )
    if (instance_type := instance_type_for(deployment)) is None:
        warn(f"no known instance type has the GPUs that it needs; give {SCRIPT} --instance-type")
    values = {
        "name": "-".join(["hotrow", *re.findall("[a-zA-Z0-9]+", deployment.name[:50])]),
        "instance_type": repr(instance_type),
        "variables": json.dumps(_variables(deployment), indent=4),
        "python": python,
    }
    with writing_deployment(out, [ARCHIVE, SCRIPT, REQUEST]) as draft:
        fill(draft, [SCRIPT], values)
        (draft / REQUEST).write_text(_sample_request(bundle, deployment))
        _write_archive(deployment, draft / ARCHIVE)
