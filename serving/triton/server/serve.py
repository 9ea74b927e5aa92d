"""From bundles or bare tables to a Triton that is ready, or to a repository for one."""

import contextlib
import dataclasses
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.common.atomic import replacing_folder
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.plugin.lookup.table import why_no_gpu
from hotrow.serving.system.environment import SAVE_HOT_KEYS_VARIABLE, TABLE_OWNER_VARIABLE
from hotrow.serving.triton.installation import (
    IMAGE_BACKENDS,
    Installation,
    find_triton,
    link_backends,
    search_triton,
)
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.layout import OWN_NAMES, Repository
from hotrow.serving.triton.repository.planning import (
    Capabilities,
    ServeOverrides,
    deploy_bundle,
    deploy_tables,
)
from hotrow.serving.triton.server import with_tables
from hotrow.serving.triton.server.flags import flags_for_release, split_backend_directory
from hotrow.serving.triton.server.launch import launch_for
from hotrow.serving.triton.server.lifecycle import Models
from hotrow.serving.triton.server.process import Address, Triton

logger = logging.getLogger(__name__)

Source = Bundle | Path
"""A path is an HPS configuration, whose tables are served bare."""

_CONTROLLED = [
    "--model-control-mode=explicit",
    "--load-model=*",
    # Otherwise the server is unready while a new version loads, and for good if one fails to.
    # The gate reports the failures that matter: see plugin/triton/gate/health.cpp.
    "--strict-readiness=false",
]


@dataclass(frozen=True)
class ServeOptions:
    address: Address = field(default_factory=Address)
    overrides: ServeOverrides = field(default_factory=ServeOverrides)
    save_hot_keys: bool = False
    verbose: bool = False
    drain_seconds: int = 10
    triton_flags: Sequence[str] = ()

    def flags(self, triton: Installation | None) -> list[str]:
        """The user's flags come last, because Triton takes the last value of each."""
        drain = f"--exit-timeout-secs={self.drain_seconds}"
        _, given = split_backend_directory(self.triton_flags)
        return [*self.address.flags(), drain, *flags_for_release(triton, self.address), *given]

    def with_backends(self, triton: Installation) -> Installation:
        folder, _ = split_backend_directory(self.triton_flags)
        return dataclasses.replace(triton, given_backends=folder)

    def variables(self) -> dict[str, str]:
        return {SAVE_HOT_KEYS_VARIABLE: "1"} if self.save_hot_keys else {}


@dataclass(frozen=True)
class Server:
    triton: Triton
    models: Models
    capabilities: Capabilities
    overrides: ServeOverrides

    @property
    def address(self) -> Address:
        return self.triton.address


def _check_needs_no_quotes(folder: Path, origin: str) -> None:
    """Triton's Python backend hands its paths to a shell, unquoted."""
    if re.search(r"[^\w@%+=,./-]", str(folder)):
        raise HotrowError(
            f"{origin}: found {str(folder)!r}, expected a path that a shell takes without quotes"
        )


def _deploy(
    sources: Sequence[Source], overrides: ServeOverrides, capabilities: Capabilities
) -> list[Deployment]:
    deployments: list[Deployment] = []
    for source in sources:
        if isinstance(source, Bundle):
            deployments.append(deploy_bundle(source, overrides, capabilities))
        else:
            deployments += deploy_tables(source, overrides, capabilities)
    names = [deployment.name for deployment in deployments]
    if len(set(names)) < len(names):
        raise HotrowError(f"the models are named {names}, but each needs a name of its own")
    for deployment in deployments:
        deployment.check_beside(deployments)
        logger.info(deployment.explain())
    return deployments


@contextlib.contextmanager
def serving(sources: Sequence[Source], options: ServeOptions) -> Iterator[Server]:
    """Run Triton for the length of the block, which starts once /v2/health/ready says so."""
    _check_needs_no_quotes(Path(tempfile.gettempdir()), "TMPDIR")
    installation = options.with_backends(find_triton())
    options.address.check_free()
    capabilities = Capabilities.of_this_machine(installation)
    deployments = _deploy(sources, options.overrides, capabilities)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hotrow-")))
        triton = Triton(options.address, None if options.verbose else scratch / "triton.log")
        repository = Repository.create(scratch, options.address.metrics_port)
        models = stack.enter_context(contextlib.closing(Models(repository, triton)))
        for deployment in deployments:
            models.place(deployment)
        installation.prepare_backends(scratch / "backends")
        variables = options.variables() | {TABLE_OWNER_VARIABLE: str(os.getpid())}
        flags = [*_CONTROLLED, *options.flags(installation)]
        launch = launch_for(repository, installation, flags, variables)
        stack.enter_context(triton.running(launch, options.drain_seconds))
        with progress("start Triton"):
            triton.wait_until_ready()
        yield Server(triton, models, capabilities, options.overrides)


def write_repository(sources: Sequence[Source], options: ServeOptions, folder: Path) -> str:
    """Returns the shell line that serves it. GPUs that are asked for need not be here."""
    _check_needs_no_quotes(folder.resolve(), "--repository")
    installation = options.with_backends(found) if (found := search_triton()) else None
    is_for_elsewhere = options.overrides.gpus and why_no_gpu()
    capabilities = (
        Capabilities() if is_for_elsewhere else Capabilities.of_this_machine(installation)
    )
    deployments = _deploy(sources, options.overrides, capabilities)
    is_ours = (folder / "views").is_dir()
    with replacing_folder(folder, OWN_NAMES if is_ours else ()) as draft:
        repository = Repository.create(draft, options.address.metrics_port)
        for each in deployments:
            repository.add(each, each.settings.version)
        if installation:
            installation.prepare_backends(draft / "backends")
        else:
            given, _ = split_backend_directory(options.triton_flags)
            link_backends(draft / "backends", list(given.iterdir()) if given else IMAGE_BACKENDS)
    written = Repository(folder.resolve())
    launch = launch_for(written, installation, options.flags(installation), options.variables())
    configs = [written.view(each.name, each.settings.version) / CONFIG for each in deployments]
    if needy := [str(config) for config in configs if with_tables.needs_python(config)]:
        wrapper = [sys.executable, "-m", with_tables.__name__, *needy, "--"]
        launch = dataclasses.replace(launch, command=[*wrapper, *launch.command])
    return launch.shell_line()
