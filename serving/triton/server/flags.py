"""The flags of tritonserver that depend on its release, or that cannot be passed on as they are."""

from collections.abc import Sequence
from pathlib import Path

from hotrow.common.errors import HotrowError, warn
from hotrow.serving.triton.installation import Installation
from hotrow.serving.triton.server.process import Address

_BACKENDS = "--backend-directory"
_BODY_LIMIT, _MOST_BODY_BYTES = "--http-max-input-size", 64 << 20
_SHARED_MEMORY = "--allow-client-shm"


def split_backend_directory(flags: Sequence[str]) -> tuple[Path | None, list[str]]:
    """Return the folder that the flags name, and the other flags.

    Triton reads only one such folder, which must hold our backend too. So the backends of the given
    one are linked into ours.
    """
    folder, others, remaining = None, [], iter(flags)
    for flag in remaining:
        name, has_value, value = flag.partition("=")
        if name != _BACKENDS:
            others.append(flag)
            continue
        value = value if has_value else next(remaining, "")
        if not (value and Path(value).is_dir()):
            raise HotrowError(f"{_BACKENDS}: found {value!r}, expected a folder of backends")
        folder = Path(value).resolve()
    return folder, others


def flags_for_release(triton: Installation | None, address: Address) -> list[str]:
    """Without an installation the release is unknown, and so no flag is safe to give."""
    if triton is None:
        return []
    flags, is_local = [], address.host == "localhost" or address.host.startswith("127.")
    if _BODY_LIMIT in triton.known_flags:
        flags.append(f"{_BODY_LIMIT}={_MOST_BODY_BYTES}")
    elif not is_local:
        warn(f"this Triton takes HTTP requests of any size on {address.host}; use a newer one")
    # From 26.04 clients may share memory only with this flag. It lets a caller read and write any
    # region that the server can open, so it is not for a server that other machines can reach.
    if _SHARED_MEMORY in triton.known_flags and is_local:
        flags.append(f"{_SHARED_MEMORY}=true")
    return flags
