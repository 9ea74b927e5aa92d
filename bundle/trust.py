"""The permissions that a user must grant before a bundle may use them. See docs/safety.md."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Literal, cast, get_args

from hotrow.common.errors import HotrowError

Trust = Literal["engine", "stores", "links"]
EVERYTHING: tuple[Trust, ...] = get_args(Trust)
TRUST_VARIABLE = "HOTROW_TRUST"


def granted(*, engine: bool = False, stores: bool = False) -> frozenset[Trust]:
    """The permissions that these options and the environment grant together."""
    words = os.environ.get(TRUST_VARIABLE, "").replace(",", " ").split()
    if unknown := [word for word in words if word not in EVERYTHING]:
        raise HotrowError(
            f"{TRUST_VARIABLE}: found {unknown[0]!r}, expected some of {','.join(EVERYTHING)}"
        )
    if engine:
        words.append("engine")
    if stores:
        words.append("stores")
    return frozenset(cast(Collection[Trust], words))


def how_to_grant(trust: Trust) -> str:
    variable = f"set {TRUST_VARIABLE}={trust}"
    return variable if trust == "links" else f"pass --trust-{trust}, or {variable}"


def check_links(folder: Path) -> None:
    """Refuse links out of the bundle, through which any file could be read, written or packed."""
    inside = os.path.realpath(folder)
    for parent, folders, files in os.walk(folder):
        for entry in (Path(parent, name) for name in (*folders, *files)):
            if entry.is_symlink() and not Path(os.path.realpath(entry)).is_relative_to(inside):
                raise HotrowError(
                    f"{entry}: found a link to {entry.readlink()}, which is outside the "
                    f"bundle; if you made it, {how_to_grant('links')}"
                )
