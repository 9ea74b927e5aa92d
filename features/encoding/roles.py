"""Gives each column of a log its role, from the user's schema, Criteo's layout or a guess."""

import itertools
import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import ConfigDict, Field, field_validator

from hotrow.common.document import Document
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.encoder import Encoding
from hotrow.features.encoding.guess import (
    IDENTIFIES_ROWS,
    Guess,
    Role,
    bag_length,
    bag_separators,
    count_cells,
    guess_role,
    vector_length,
)
from hotrow.features.encoding.schema import (
    LONGEST_BAG,
    BagColumn,
    DenseColumn,
    KeyType,
    Label,
    Separators,
)
from hotrow.features.readers.criteo import DENSE_COLUMNS, ID_COLUMNS, has_criteo_columns
from hotrow.features.readers.log import Log
from hotrow.features.readers.names import canonical_name, declared_type, natural_sort_key
from hotrow.features.readers.numbers import decimal_mark
from hotrow.features.readers.prices import split_price

_SAMPLE_ROWS = 20_000
_LABEL_RULE = re.compile(r"(.*?)\s*(?:(>=|==?|>|<=?)\s*(.*))?", re.DOTALL)


class ColumnOverride(Document):
    model_config = ConfigDict(extra="forbid")

    role: Role | None = None
    keys_of: str | None = None
    separators: Separators | None = None
    length: Annotated[int, Field(ge=1, le=LONGEST_BAG)] | None = None
    pooling: Literal["mean", "sum"] | None = None

    @property
    def describes_a_bag(self) -> bool:
        return bool(self.separators or self.length or self.pooling)


class SchemaOverrides(Document):
    """The contents of a --schema file. Whatever it leaves out is guessed."""

    model_config = ConfigDict(extra="forbid")
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1] = 1
    label: str | None = None
    time: str | None = None
    columns: dict[str, ColumnOverride] = Field(default_factory=dict)

    @field_validator("columns", mode="before")
    @classmethod
    def _expand_bare_roles(cls, columns: Any) -> Any:
        if not isinstance(columns, dict):
            return columns
        return {name: {"role": c} if isinstance(c, str) else c for name, c in columns.items()}

    @classmethod
    def read_toml(cls, path: Path) -> Self:
        try:
            data = path.read_bytes()
            document = tomllib.loads(data.decode(json.detect_encoding(data)))
        except ValueError as error:
            raise HotrowError(f"{path}: not valid TOML: {error}") from None
        return cls.parse(json.dumps(document, default=str), path)


@dataclass(frozen=True)
class Roles:
    encoding: Encoding
    """For a new model, the means and deviations of its dense columns are not yet fitted."""
    described: list[tuple[str, str]]
    """Each column as the log spells it, and its role in words."""

    def lines(self) -> list[str]:
        """Return one line for each role, which lists its columns."""
        columns: dict[str, list[str]] = {}
        for name, role in self.described:
            columns.setdefault(role, []).append(name)
        return [f"{role}: {', '.join(names)}" for role, names in columns.items()]


def _label_of(log: Log, rule: str | None) -> Label:
    if rule is None and "label" not in log.header:
        raise HotrowError(
            f"{log.files[0]}: found no label column; name it with "
            f"--label (the columns are {', '.join(log.columns[:50])})"
        )
    parts = _LABEL_RULE.fullmatch(rule or "label")
    name, sign, value = rule or "label", "", ""
    if parts and rule not in log.columns:
        name, sign, value = parts.groups("")
    name = canonical_name(log.columns[log.header.position(name)])
    if not sign:
        return Label(name=name)
    if sign in ("=", "==") and value:
        return Label(name=name, equals=value)
    if sign == ">=" and re.fullmatch(r"-?\d{1,15}(\.\d+)?", value):
        return Label(name=name, at_least=float(value))
    raise HotrowError(f"--label: found {rule!r}, expected COLUMN, COLUMN>=NUMBER or COLUMN=VALUE")


def _first_rows(log: Log) -> Iterator[pa.Table]:
    """Yield the rows as text, except ragged ones, for as long as the files' columns are alike."""
    columns = range(len(log.columns))
    for part in map(log.part, range(len(log.files))):
        if part.header.names != log.columns:
            return
        for chunk in part.chunks(columns):
            rows = chunk.load()
            whole = np.ones(len(rows), np.bool_)
            whole[list(rows.ragged())] = False
            yield pa.table([rows.strings(column) for column in columns], log.columns).filter(whole)


def _sample(log: Log) -> list[Counter[str]]:
    """Count each column's values in the first rows. The last fifth, maybe test rows, is unused."""
    tables, rows = [], 0
    for table in _first_rows(log):
        tables.append(table)
        rows += len(table)
        if rows >= _SAMPLE_ROWS:
            break
    if rows == 0:
        raise HotrowError(
            f"{log.files[0]}: found no rows of {len(log.columns)} fields below the header"
        )
    taken = pa.concat_tables(tables)[: math.ceil(min(rows, _SAMPLE_ROWS) * 4 / 5)]
    return [count_cells(column) for column in taken.columns]


def _criteo_role(name: str) -> Guess:
    if name in (*ID_COLUMNS, *DENSE_COLUMNS):
        return Guess("id" if name in ID_COLUMNS else "number")
    return Guess("ignore", IDENTIFIES_ROWS if name == "ID" else "it is not in Criteo's layout")


def _bag(column: str, choice: ColumnOverride, cells: Counter[str], number: int) -> BagColumn:
    name, declared = canonical_name(column), declared_type(column) == "token_seq"
    separators = choice.separators or (" " if declared else bag_separators(cells))
    stem = name.lower() if re.fullmatch(r"[A-Z0-9_]+", name) else f"bag-{number}"
    return BagColumn(
        name=name,
        separators=separators,
        length=choice.length or bag_length(cells, separators),
        pooling=choice.pooling or "mean",
        input=f"{stem}_keys",
    )


def _vector(column: str, cells: Counter[str]) -> list[DenseColumn]:
    separators = bag_separators(cells)
    return [
        DenseColumn(name=canonical_name(column), position=position, separators=separators)
        for position in range(vector_length(column, cells, separators))
    ]


def _decide(log: Log, column: int, choice: ColumnOverride, cells: Counter[str]) -> Guess:
    name = log.columns[column]
    if choice.describes_a_bag and choice.role not in (None, "bag"):
        raise HotrowError(f"columns.{name} has a bag's settings, but its role is {choice.role}")
    if choice.role or choice.describes_a_bag:
        return Guess(choice.role or "bag", "the schema says")
    if has_criteo_columns(log.header):
        return _criteo_role(canonical_name(name))
    mark = log.read_options.decimal or decimal_mark(
        split_price(cell)[0] for cell in itertools.islice(cells, 500)
    )
    return guess_role(name, cells, mark)


def _key_space(log: Log, column: int, role: Role, chosen: dict[int, ColumnOverride]) -> str:
    place = f"columns.{log.columns[column]}.keys_of"
    other = log.header.position(chosen[column].keys_of or "")
    if role in ("number", "vector"):
        raise HotrowError(f"{place} applies to ids and bags, but this is a column of numbers")
    further = chosen.get(other, ColumnOverride()).keys_of
    if further and log.header.position(further) != other:
        raise HotrowError(
            f"{place} must name a column with keys of its own, but {log.columns[other]} "
            f"takes the keys of {further}"
        )
    return canonical_name(log.columns[other])


def _described(log: Log, encoding: Encoding, time: str | None, others: dict[int, str]) -> Roles:
    rule = str(encoding.label).removeprefix(encoding.label.name)
    named = {time: "time"} if time else {}
    named |= {encoding.label.name: f"label, 1 where {rule}" if rule else "label"}
    named |= dict.fromkeys(encoding.id_columns, "id")
    named |= {column.name: "number" for column in encoding.dense_columns}
    named |= {name: f"vector of {n} numbers" for name, n in encoding.vector_lengths.items()}
    for bag in encoding.bag_columns:
        named[bag.name] = f"bag of up to {bag.length} ids, split at {bag.separators!r}"
    roles = others | {log.header.position(name): role for name, role in named.items()}
    columns = [(name, roles.get(n, "ignored")) for n, name in enumerate(log.columns) if name]
    return Roles(encoding, columns)


def assign_roles(log: Log, choices: SchemaOverrides, key_type: KeyType = "int64") -> Roles:
    header, label = log.header, _label_of(log, choices.label)
    if has_criteo_columns(header) and not choices.columns:
        for name in (*DENSE_COLUMNS, *ID_COLUMNS):
            header.position(name)  # This fails if the column is missing.
    chosen = {header.position(name): choice for name, choice in choices.columns.items()}
    names, sample = [canonical_name(name) for name in log.columns], _sample(log)
    taken = {header.position(name) for name in (label.name, choices.time) if name}
    why_ignored = {}
    ids, numbers, bags, row_ids, spaces = [], [], list[BagColumn](), [], {}
    # The columns are sorted by name, so that their order in the file does not change the model.
    for column, name in sorted(enumerate(names), key=lambda pair: natural_sort_key(pair[1])):
        if column in taken or not name:
            continue
        choice = chosen.get(column, ColumnOverride())
        guess = _decide(log, column, choice, sample[column])
        why_ignored[column] = f"ignored, as {guess.why}"
        if guess.role == "id":
            ids.append(name)
        elif guess.role == "number":
            numbers.append(DenseColumn(name=name))
        elif guess.role == "vector":
            numbers += _vector(log.columns[column], sample[column])
        elif guess.role == "bag":
            bags.append(_bag(log.columns[column], choice, sample[column], len(bags)))
        elif guess.why == IDENTIFIES_ROWS:
            row_ids.append(name)
        if choice.keys_of:
            spaces[name] = _key_space(log, column, guess.role, chosen)
    if not ids and not bags:
        raise HotrowError(
            f'{log.files[0]}: found no column of ids; give one the role "id" in a --schema file'
        )
    encoding = Encoding(
        format_version=2,
        key_type=key_type,
        label=label,
        id_columns=ids,
        bag_columns=bags,
        dense_columns=numbers,
        key_spaces=spaces,
        row_ids=row_ids,
    )
    return _described(log, encoding, choices.time, why_ignored)


def keep_roles(log: Log, choices: SchemaOverrides, encoding: Encoding) -> Roles:
    """Take the roles from a model that is trained further, and check that `choices` agree."""
    if choices.label and (label := _label_of(log, choices.label)) != encoding.label:
        raise HotrowError(
            f"--label cannot be {label}, as the model was trained on {encoding.label}"
        )
    kept = {log.header.position(name): "id" for name in encoding.id_columns}
    kept |= {log.header.position(column.name): "number" for column in encoding.dense_columns}
    kept |= {log.header.position(name): "vector" for name in encoding.vector_lengths}
    kept |= {log.header.position(bag.name): "bag" for bag in encoding.bag_columns}
    taken = {log.header.position(name) for name in (encoding.label.name, choices.time) if name}
    for name, choice in choices.columns.items():
        column = log.header.position(name)
        role = kept.get(column, "ignore")
        if choice.role not in (None, role) and column not in taken:
            raise HotrowError(
                f"columns.{name} cannot be {choice.role}, as its role in the model is {role}"
            )
    return _described(log, encoding, choices.time, {})
