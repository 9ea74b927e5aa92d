"""The stages of `hotrow deploy`: open a bundle, and decide what its deployment needs."""

import re
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.trust import granted
from hotrow.common.errors import HotrowError, warn
from hotrow.pipelines.serving import serve_overrides
from hotrow.serving.deploy.container import Container, find_source
from hotrow.serving.deploy.sagemaker import write_sagemaker
from hotrow.serving.runtimes.base import RuntimeName

# The first release with the fixes of all NVIDIA's security bulletins for Triton up to August 2026.
_OLDEST_FIXED_TRITON = "26.06"


def plan_container(
    folder: Path, gpus: list[int] | None, image: str, source: Path | None, trust_stores: bool
) -> Container:
    if image.split() != [image]:
        raise HotrowError(f"--triton-image must be an image's name, without spaces, not {image!r}")
    if (tag := re.search(r"tritonserver:(\d\d\.\d\d)", image)) and tag[1] < _OLDEST_FIXED_TRITON:
        warn(f"Triton {tag[1]} has known vulnerabilities; use {_OLDEST_FIXED_TRITON} or later")
    bundle = Bundle.open(folder, granted(stores=trust_stores))
    bundle.check_stores_allowed()
    return Container(bundle, gpus or bundle.config.deployed_device_list, image, find_source(source))


def pack_for_sagemaker(
    folder: Path, out: Path, runtime: RuntimeName, gpus: list[int] | None, trust_engine: bool
) -> None:
    # A bundle with a store is refused later with the real reason, so trust is not asked for here.
    bundle = Bundle.open(folder, granted(engine=trust_engine, stores=True))
    write_sagemaker(bundle, serve_overrides(runtime, gpus), out)
