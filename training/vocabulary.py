"""The vocabulary: which keys get an embedding row, and each one's row number."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotrow.common.jit import compiled
from hotrow.features.encoding.bags import PADDING_KEY
from hotrow.features.encoding.encoder import Encoding
from hotrow.training.records import RecordRange

Keys = NDArray[np.int64]
PADDING_ROW, ABSENT_ROW, FIRST_ROW = 0, 1, 2
"""The first two rows stay zero. Padding is 0 both as a key and as a row, so one mask finds both."""
SHARED = "embedding"
_SPILL_KEYS, _MOST_SPILLS = 1 << 22, 1024
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


def slot_spaces(encoding: Encoding) -> list[str]:
    """Name the key space of each slot of a record's `keys`."""
    columns = encoding.id_columns + [b.name for b in encoding.bag_columns for _ in range(b.length)]
    return [encoding.key_space(column) for column in columns]


def table_suffix(column: str, slot: int) -> str:
    """Use the column's name if that is valid in a table's name, and otherwise its slot's number."""
    return column.lower() if re.fullmatch(r"[A-Z0-9_]{1,80}", column) else f"slot-{slot}"


def linear_table(embedding_table: str) -> str:
    return embedding_table.replace(SHARED, "linear", 1)


def slot_groups(encoding: Encoding, per_feature: bool) -> dict[str, list[int]]:
    """Map each embedding table's name to the key slots that look it up."""
    spaces = slot_spaces(encoding)
    groups: dict[str, list[int]] = {}
    for slot, space in enumerate(spaces):
        own = f"{SHARED}-{table_suffix(space, spaces.index(space))}"
        groups.setdefault(own if per_feature else SHARED, []).append(slot)
    return groups


def total_by_key(keys: Keys, counts: Keys) -> tuple[Keys, Keys]:
    distinct, position = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(position, counts, len(distinct)).astype(np.int64)


def count_keys(
    rows: RecordRange, groups: list[list[int]], folder: Path
) -> Iterator[tuple[int, Keys, Keys]]:
    """Yield a group's number, some of its distinct keys, and how often each occurs.

    Most ids of a long log occur once and get no row. So that they need no memory either, the counts
    are hash-partitioned into files, and each file is summed on its own.
    """
    files = [min(len(rows) * len(slots) // _SPILL_KEYS + 1, _MOST_SPILLS) for slots in groups]
    spills = [[folder / f"counts-{g}-{n}" for n in range(count)] for g, count in enumerate(files)]
    for path in (path for paths in spills for path in paths):
        path.write_bytes(b"")
    for records in rows.blocks():
        for slots, paths in zip(groups, spills, strict=True):
            keys, counts = np.unique(records["keys"][:, slots], return_counts=True)
            home = keys % len(paths)
            order = np.argsort(home)
            homes, firsts = np.unique(home[order], return_index=True)
            pairs = np.split(np.stack([keys, counts], axis=1)[order], firsts[1:])
            for number, part in zip(homes, pairs, strict=True):
                with paths[number].open("ab") as file:
                    file.write(part.data)
    for group, paths in enumerate(spills):
        for path in paths:
            keys, counts = total_by_key(*np.fromfile(path, np.int64).reshape(-1, 2).T)
            path.unlink()
            yield group, keys[keys != PADDING_KEY], counts[keys != PADDING_KEY]


@compiled
def _probe(index: NDArray[np.int64], known: Keys, key: int) -> int:
    """Find `key`, or the free slot for it, in `index`: a linear-probing table of positions."""
    at = np.int64(np.uint64(key) * _SCATTER >> np.uint64(24)) & (len(index) - 1)
    while index[at] >= 0 and known[index[at]] != key:
        at = (at + 1) & (len(index) - 1)
    return int(at)


@compiled
def _fill(index: NDArray[np.int64], known: Keys) -> None:
    for position in range(len(known)):
        index[_probe(index, known, known[position])] = position


@compiled
def _find(index: NDArray[np.int64], known: Keys, keys: Keys, first_row: int) -> NDArray[np.int64]:
    rows = np.empty(len(keys), np.int64)
    for n, key in enumerate(keys):
        position = index[_probe(index, known, key)]
        rows[n] = first_row + position if position >= 0 else ABSENT_ROW
    return rows


@dataclass(frozen=True)
class Group:
    """One table's keys, commonest first, so that a cache can start from the leading rows."""

    name: str
    slots: list[int]
    keys: Keys
    counts: Keys


class Vocabulary:
    """Maps keys to row numbers. The rows of all the groups are numbered in one sequence."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.rows: list[slice] = []
        self._indexes = []
        self.end = FIRST_ROW
        for group in groups:
            self.rows.append(slice(self.end, self.end + len(group.keys)))
            self.end += len(group.keys)
            slots = 2 ** (len(group.keys) * 3 // 2).bit_length()  # At most two thirds are used.
            index = np.full(slots, -1)
            _fill(index, group.keys)
            self._indexes.append(index)

    def __len__(self) -> int:
        return self.end - FIRST_ROW

    @property
    def counts(self) -> Keys:
        """How often each row's key occurs."""
        return np.concatenate([np.zeros(FIRST_ROW, np.int64), *(g.counts for g in self.groups)])

    def find(self, group: int, keys: Keys) -> NDArray[np.int64]:
        known, first_row = self.groups[group].keys, self.rows[group].start
        return _find(self._indexes[group], known, keys.flatten(), first_row).reshape(keys.shape)

    def rows_of(self, keys: Keys) -> NDArray[np.int64]:
        """Find the row numbers for the `keys` of some records."""
        rows = np.empty(keys.shape, np.int64)
        for number, group in enumerate(self.groups):
            rows[:, group.slots] = self.find(number, keys[:, group.slots])
        rows[keys == PADDING_KEY] = PADDING_ROW
        return rows


def build_vocabulary(
    rows: RecordRange,
    groups: dict[str, list[int]],
    min_count: int,
    folder: Path,
    earlier: Vocabulary | None = None,
) -> Vocabulary:
    """Keep the keys that occur at least `min_count` times, and all of an `earlier` vocabulary."""
    found = [[(g.keys, g.counts)] for g in earlier.groups] if earlier else [[] for _ in groups]
    for group, keys, counts in count_keys(rows, list(groups.values()), folder):
        kept = counts >= min_count
        if earlier:
            kept |= earlier.find(group, keys) != ABSENT_ROW
        found[group].append((keys[kept], counts[kept]))
    built = []
    for (name, slots), parts in zip(groups.items(), found, strict=True):
        keys, counts = total_by_key(*map(np.concatenate, zip(*parts, strict=True)))
        if len(keys) == 0:
            # A table cannot be empty. No lookup finds this row, and it stays zero.
            keys, counts = np.array([PADDING_KEY]), np.array([0])
        order = np.argsort(-counts, kind="stable")
        built.append(Group(name, slots, keys[order], counts[order]))
    return Vocabulary(built)
