"""Builds a bundle's engine in a child process, because TensorRT may abort the one that it is in."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.hps_config.bundle import ENGINE, PLAN, Bundle, sha256_of
from hotrow.serving.engine.library import installed_flavour, link_rtx_library
from hotrow.serving.engine.record import EngineRecord
from hotrow.serving.environment import BUNDLES_VARIABLE, prepended


def build_engine(
    bundle: Bundle, max_batch: int | None = None, opt_batch: int | None = None
) -> EngineRecord:
    """The engine takes 1 to `max_batch` rows and is tuned for `opt_batch`."""
    max_batch = max_batch or bundle.config.max_batch_size
    opt_batch = opt_batch or max_batch
    if opt_batch > max_batch:
        raise HotrowError(f"--opt-batch: found {opt_batch}, expected at most {max_batch}")
    flavour = installed_flavour()
    with (
        replacing_file(bundle.folder / PLAN) as draft,
        tempfile.TemporaryDirectory() as links,
        progress(f"build with {flavour}"),
    ):
        link_rtx_library(Path(links))
        arguments = [bundle.folder, draft, flavour, opt_batch, max_batch]
        child = subprocess.run(
            [sys.executable, "-m", "hotrow.serving.engine.builder", *map(str, arguments)],
            env=os.environ
            | prepended("LD_LIBRARY_PATH", links)
            | prepended(BUNDLES_VARIABLE, bundle.folder),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode != 0:
            cause = child.stderr.strip() or f"it ended with status {child.returncode}"
            raise HotrowError(f"{flavour} could not build {bundle.folder / PLAN}: {cause}")
        record = EngineRecord(
            format_version=1,
            bundle_id=bundle.manifest.id,
            flavour=flavour,
            version=child.stdout.splitlines()[-1],
            max_batch=max_batch,
            checksum=sha256_of(draft),
        )
    record.write(bundle.folder / ENGINE)
    return record
