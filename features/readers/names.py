"""Normalises column names, and finds a column however its name is spelled."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Sequence

from hotrow.common.errors import HotrowError

_DECLARED_TYPE = re.compile(r":(token|token_seq|float)\s*$", re.IGNORECASE)
_MOST_LISTED = 12


@functools.lru_cache(maxsize=4096)
def canonical_name(name: str) -> str:
    """Turn `User id`, `user-id` or `user_id:token` into `USER_ID`. Keys are hashed from this."""
    bare = _DECLARED_TYPE.sub("", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_-]+", "_", bare.upper()).strip("_")


def declared_type(name: str) -> str | None:
    """Return the type in a RecBole column name such as `genres:token_seq`."""
    found = _DECLARED_TYPE.search(name)
    return found[1].lower() if found else None


def natural_sort_key(name: object) -> list[str | int]:
    """Return a sort key that puts day_2 before day_10."""
    parts: list[str | int] = list(re.split(r"([0-9]+)", str(name)))
    parts[1::2] = [int(digits) for digits in parts[1::2]]
    return parts


class Header:
    """A file's column names. `source` names the file in errors."""

    def __init__(self, source: object, names: Sequence[str]) -> None:
        self.source, self.names = source, list(names)
        self._exact: dict[str, list[int]] = {}
        self._loose: dict[str, list[int]] = {}
        for position, name in enumerate(map(canonical_name, names)):
            self._exact.setdefault(name, []).append(position)
            self._loose.setdefault(name.replace("_", ""), []).append(position)

    def _positions(self, name: str) -> list[int]:
        wanted = canonical_name(name)
        return self._exact.get(wanted) or self._loose.get(wanted.replace("_", ""), [])

    def __contains__(self, name: str) -> bool:
        return bool(self._positions(name))

    def position(self, name: str) -> int:
        positions = self._positions(name)
        if len(positions) == 1:
            return positions[0]
        message = f"{self.source}: found {len(positions)} columns named {name}, expected 1"
        if not positions:
            by_likeness = difflib.get_close_matches(canonical_name(name), self._exact, 99, 0)
            nearest = sorted(self._exact[near][0] for near in by_likeness[:_MOST_LISTED])
            listed = ", ".join(self.names[position][:40] for position in nearest)
            message += f"; it has {listed}"
            if len(self.names) > len(nearest):
                message += ", ..."
        raise HotrowError(message)
