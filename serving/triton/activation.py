"""A folder that Triton's Python backend takes for an environment."""

import sysconfig
from pathlib import Path

SITE_PACKAGES = Path("lib", f"python{sysconfig.get_python_version()}", "site-packages")
_ACTIVATE = 'export PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd):$PATH"\n'
# The stub embeds the image's Python, which looks for its packages beside the first python3 on the
# PATH. That need never run.
_LANDMARK = '#!/bin/sh\necho "this marks an environment for Triton, and is no Python" >&2\nexit 1\n'


def write_activation(folder: Path) -> None:
    """What makes `folder` an EXECUTION_ENV_PATH."""
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / "activate").write_text(_ACTIVATE)
    (folder / "bin" / "python3").write_text(_LANDMARK)
    (folder / "bin" / "python3").chmod(0o755)
    (folder / "pyvenv.cfg").write_text("include-system-site-packages = false\n")
