"""The command and the environment that start Triton on a repository."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from hotrow.plugin import library_path
from hotrow.serving.system.environment import BUNDLES_VARIABLE, prepended
from hotrow.serving.triton.installation import Installation
from hotrow.serving.triton.repository.layout import Repository


@dataclass(frozen=True)
class Launch:
    command: list[str]
    lists: dict[str, list[str]]
    """What goes in front of the colon-separated lists in these environment variables."""
    variables: dict[str, str]

    def environment(self) -> dict[str, str]:
        environment = os.environ | self.variables
        for variable, entries in self.lists.items():
            environment |= prepended(variable, *entries)
        return environment

    def shell_line(self) -> str:
        words = [
            f'{variable}={shlex.quote(":".join(entries))}"${{{variable}:+:${variable}}}"'
            if variable.endswith("PATH")
            else f"{variable}={shlex.quote(':'.join(entries))}"
            for variable, entries in self.lists.items()
        ]
        words += [f"{variable}={shlex.quote(value)}" for variable, value in self.variables.items()]
        return " ".join([*words, shlex.join(self.command)])


def preloaded_libraries() -> list[Path]:
    """The TensorRT plugin, and the gate that bounds queues and guards model control."""
    plugin = Path(library_path())
    return [plugin, plugin.with_name("libhotrow_gate.so")]


def launch_for(
    repository: Repository, triton: Installation | None, flags: list[str], variables: dict[str, str]
) -> Launch:
    """Without an installation, the command is for whichever tritonserver is on the PATH then."""
    libraries = preloaded_libraries()
    # LD_PRELOAD cannot hold a space, so such libraries are named alone and found by their folder.
    by_name = " " in str(libraries[0])
    folders = [libraries[0].parent] * by_name + (triton.library_folders if triton else [])
    lists: dict[str, list[object]] = {
        "LD_PRELOAD": [library.name if by_name else library for library in libraries],
        "LD_LIBRARY_PATH": list(folders),
        # The Python backend takes its packages from the first python3 on the PATH.
        "PATH": [Path(sys.executable).parent],
        BUNDLES_VARIABLE: [repository.bundles],
    }
    command = [
        str(triton.program) if triton else "tritonserver",
        f"--model-repository={repository.models}",
        "--disable-auto-complete-config",
        f"--backend-directory={repository.root / 'backends'}",
    ]
    listed = {name: list(map(str, entries)) for name, entries in lists.items() if entries}
    return Launch([*command, *flags], listed, variables)
