"""Environment variables that configure the native library. docs/configuration.md lists them."""

import os

BUNDLES_VARIABLE = "HOTROW_BUNDLES"
TABLE_OWNER_VARIABLE = "HOTROW_TABLE_OWNER"
COMPILE_VARIABLE = "HOTROW_COMPILE"
CONTROL_SOCKET_VARIABLE = "HOTROW_CONTROL_SOCKET"
SAVE_HOT_KEYS_VARIABLE = "HOTROW_SAVE_HOT_KEYS"


def prepended(variable: str, *entries: object) -> dict[str, str]:
    """Return a colon-separated variable of this process, with `entries` moved to its front."""
    parts = [*map(str, entries), *os.environ.get(variable, "").split(":")]
    return {variable: ":".join(dict.fromkeys(filter(None, parts)))}
