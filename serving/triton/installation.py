"""Finds a tritonserver: the one on the PATH, or else the one in NVIDIA's PyTriton wheel.

`python -m hotrow.serving.triton.installation` unpacks that wheel if there is neither.
"""

import functools
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from hotrow.common.atomic import replacing_folder
from hotrow.common.errors import HotrowError
from hotrow.common.progress import progress
from hotrow.serving import backend

_WHEEL = "nvidia-pytriton==0.7.0"
# The wheel requires NumPy 1, so it is kept where pip will not try to satisfy that.
PRIVATE_SITES = Path(sys.prefix, "share", "hotrow")
_PRIVATE_SITE = PRIVATE_SITES / "triton"
_IN_WHEEL = Path("pytriton", "tritonserver")
_STUB = "triton_python_backend_stub"
_OUR_BACKEND = Path(backend.__file__).parent
IMAGE_BACKENDS = [Path("/opt/tritonserver/backends", name) for name in ("python", "tensorrt")]
"""The other backends that we use, where NVIDIA's images have them."""


def link_backends(folder: Path, others: list[Path]) -> None:
    """Whole folders are linked, since Triton refuses a library that lies outside its backend's."""
    folder.mkdir()
    links = {other.name: other for other in others} | {"hotrow": _OUR_BACKEND}
    for name, target in links.items():
        (folder / name).symlink_to(target)


@dataclass(frozen=True)
class Installation:
    program: Path
    wheel_site: Path | None = None
    given_backends: Path | None = None
    """The user's --backend-directory, which takes the place of this Triton's own."""

    @property
    def backends(self) -> Path:
        return self.given_backends or self.program.resolve().parent.parent / "backends"

    @functools.cached_property
    def known_flags(self) -> frozenset[str]:
        """Triton refuses to start with any other flag, and releases differ in theirs."""
        usage = subprocess.run([self.program, "--help"], capture_output=True, errors="replace")
        return frozenset(re.findall(r"^ +(--[\w-]+)", usage.stdout + usage.stderr, re.MULTILINE))

    @property
    def has_tensorrt_backend(self) -> bool:
        return (self.backends / "tensorrt").is_dir()

    @property
    def library_folders(self) -> list[Path]:
        """What the wheel's stub needs on its library path."""
        if self.wheel_site is None:
            return []
        return [self.wheel_site / "nvidia_pytriton.libs", Path(sysconfig.get_config_var("LIBDIR"))]

    def prepare_backends(self, folder: Path) -> None:
        """Write a folder of this Triton's backends and ours."""
        if self.given_backends or self.wheel_site is None:
            link_backends(folder, list(self.backends.glob("*")))
            return
        link_backends(folder, [])
        # The wheel's Python backend lacks the stub for this Python.
        stubs = self.wheel_site / _IN_WHEEL / "python_backend_stubs"
        stub = stubs / sysconfig.get_python_version() / _STUB
        if not stub.is_file():
            raise HotrowError(
                f"found Python {sysconfig.get_python_version()}, expected one that {_WHEEL} "
                f"supports: {', '.join(sorted(path.name for path in stubs.iterdir()))}"
            )
        python = shutil.copytree(self.backends / "python", folder / "python")
        Path(shutil.copy(stub, python)).chmod(0o755)


def search_triton() -> Installation | None:
    if on_path := shutil.which("tritonserver"):
        program = Path(on_path).resolve()
        from_wheel = program.parts[-4:-2] == _IN_WHEEL.parts
        return Installation(program, program.parents[3] if from_wheel else None)
    sites = [_PRIVATE_SITE]
    if (spec := importlib.util.find_spec("pytriton")) and spec.origin:
        sites.append(Path(spec.origin).parents[1])
    for site in sites:
        if (program := site / _IN_WHEEL / "bin" / "tritonserver").is_file():
            return Installation(program, site)
    return None


def find_triton() -> Installation:
    if installation := search_triton():
        return installation
    raise HotrowError(
        "found no tritonserver on the PATH; to use the one in NVIDIA's wheel, run: "
        f"{sys.executable} -m {__name__}"
    )


def install_privately(requirement: str, site: Path, title: str) -> None:
    with progress(f"download {title}"), replacing_folder(site, ()) as draft:
        command = ["pip", "install", "--no-deps", "--no-compile", f"--target={draft}", requirement]
        pip = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True)
        if pip.returncode != 0:
            raise HotrowError(f"pip could not install {requirement}: {pip.stderr.strip()}")


def ensure_triton() -> Installation:
    if search_triton() is None:
        install_privately(_WHEEL, _PRIVATE_SITE, "Triton")
    return find_triton()


if __name__ == "__main__":
    try:
        print(f"Triton: {ensure_triton().program}")
    except (HotrowError, OSError) as error:
        sys.exit(f"error: {error}")
