"""Gives each column of a log its role: from the user's word, Criteo's layout, or a guess."""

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
from hotrow.features.readers.names import canonical_name, counting_order, declared_type
from hotrow.features.readers.numbers import decimal_mark

_SAMPLE_ROWS = 20_000
_LABEL_RULE = re.compile(r"(.*?)\s*(?:(>=|==?|>|<=?)\s*(.*))?", re.DOTALL)


class ColumnChoice(Document):
    model_config = ConfigDict(extra="forbid")

    role: Role | None = None
    keys_of: str | None = None
    separators: Separators | None = None
    length: Annotated[int, Field(ge=1, le=LONGEST_BAG)] | None = None
    pooling: Literal["mean", "sum"] | None = None

    @property
    def describes_a_bag(self) -> bool:
        return bool(self.separators or self.length or self.pooling)


class Choices(Document):
    """The user's TOML file. What it leaves out is worked out."""

    model_config = ConfigDict(extra="forbid")
    NEWEST_VERSION: ClassVar[int] = 1

    format_version: Literal[1] = 1
    label: str | None = None
    time: str | None = None
    columns: dict[str, ColumnChoice] = Field(default_factory=dict)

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
    """Its numbers are yet to be standardised."""
    described: list[tuple[str, str]]
    """Each column as the log spells it, and its role in words."""

    def lines(self) -> list[str]:
        roles = dict.fromkeys(role for _, role in self.described)
        return [f"{r}: {', '.join(n for n, role in self.described if role == r)}" for r in roles]


def _label_of(log: Log, rule: str | None) -> Label:
    if rule is None and "label" not in log.header:
        raise HotrowError(
            f"{log.files[0]}: found no label column, expected one to train on; name it with "
            f"--label (the columns are {', '.join(log.columns[:50])})"
        )
    parts = _LABEL_RULE.fullmatch(rule or "label")
    name, sign, value = (rule, "", "") if not parts or rule in log.columns else parts.groups("")
    name = canonical_name(log.columns[log.header.position(name or "")])
    if not sign:
        return Label(name=name)
    if sign in ("=", "==") and value:
        return Label(name=name, equals=value)
    if sign == ">=" and re.fullmatch(r"-?\d{1,15}(\.\d+)?", value):
        return Label(name=name, at_least=float(value))
    raise HotrowError(f"--label: found {rule!r}, expected COLUMN, COLUMN>=NUMBER or COLUMN=VALUE")


def _first_rows(log: Log) -> Iterator[pa.Table]:
    """As text, less the ragged ones, for as long as the files have the same columns."""
    columns = range(len(log.columns))
    for part in map(log.part, range(len(log.files))):
        if part.header.names != log.columns:
            return
        for piece in part.pieces(columns):
            rows = piece.load()
            whole = np.ones(len(rows), np.bool_)
            whole[list(rows.ragged())] = False
            yield pa.table([rows.strings(column) for column in columns], log.columns).filter(whole)


def _sample(log: Log) -> list[Counter[str]]:
    """The cells of each column in the first rows, less a fifth that may be the test rows."""
    tables, rows = [], 0
    for table in _first_rows(log):
        tables.append(table)
        if (rows := rows + len(table)) >= _SAMPLE_ROWS:
            break
    if rows == 0:
        raise HotrowError(
            f"{log.files[0]}: found no rows of {len(log.columns)} fields below the header, "
            "expected some to train on"
        )
    taken = pa.concat_tables(tables)[: math.ceil(min(rows, _SAMPLE_ROWS) * 4 / 5)]
    return [count_cells(column) for column in taken.columns]


def _criteo_role(name: str) -> Guess:
    if name in (*ID_COLUMNS, *DENSE_COLUMNS):
        return Guess("id" if name in ID_COLUMNS else "number")
    return Guess("ignore", IDENTIFIES_ROWS if name == "ID" else "it is not in Criteo's layout")


def _bag(column: str, choice: ColumnChoice, cells: Counter[str], number: int) -> BagColumn:
    name, declared = canonical_name(column), declared_type(column) == "token_seq"
    separators = choice.separators or (" " if declared else bag_separators(cells))
    plain = re.fullmatch(r"[A-Z0-9_]+", name)
    return BagColumn(
        name=name,
        separators=separators,
        length=choice.length or bag_length(cells, separators),
        pooling=choice.pooling or "mean",
        input=f"{name.lower() if plain else f'bag-{number}'}_keys",
    )


def _decide(log: Log, column: int, choice: ColumnChoice, cells: Counter[str]) -> Guess:
    name = log.columns[column]
    if choice.describes_a_bag and choice.role not in (None, "bag"):
        raise HotrowError(f"columns.{name}: found a bag's settings, but the role {choice.role}")
    if choice.role or choice.describes_a_bag:
        return Guess(choice.role or "bag", "the schema says")
    if has_criteo_columns(log.header):
        return _criteo_role(canonical_name(name))
    mark = log.spelling.decimal or decimal_mark(itertools.islice(cells, 500))
    return guess_role(name, cells, mark)


def _key_space(log: Log, column: int, role: Role, chosen: dict[int, ColumnChoice]) -> str:
    place, other = (
        f"columns.{log.columns[column]}.keys_of",
        log.header.position(chosen[column].keys_of or ""),
    )
    if role == "number":
        raise HotrowError(f"{place}: found it on a column of numbers, expected ids or a bag")
    further = chosen.get(other, ColumnChoice()).keys_of
    if further and log.header.position(further) != other:
        raise HotrowError(
            f"{place}: found {log.columns[other]}, which takes the keys of {further}, "
            "expected a column with keys of its own"
        )
    return canonical_name(log.columns[other])


def _described(log: Log, encoding: Encoding, time: str | None, others: dict[int, str]) -> Roles:
    rule = str(encoding.label).removeprefix(encoding.label.name)
    named = {time: "time"} if time else {}
    named |= {encoding.label.name: f"label, 1 where {rule}" if rule else "label"}
    named |= dict.fromkeys(encoding.id_columns, "id")
    named |= {column.name: "number" for column in encoding.dense_columns}
    for bag in encoding.bag_columns:
        named[bag.name] = f"bag of up to {bag.length} ids, split at {bag.separators!r}"
    roles = others | {log.header.position(name): role for name, role in named.items()}
    columns = [(name, roles.get(n, "ignored")) for n, name in enumerate(log.columns) if name]
    return Roles(encoding, columns)


def assign_roles(log: Log, choices: Choices, key_type: KeyType = "int64") -> Roles:
    header, label = log.header, _label_of(log, choices.label)
    if has_criteo_columns(header) and not choices.columns:
        for name in (*DENSE_COLUMNS, *ID_COLUMNS):
            header.position(name)
    chosen = {header.position(name): choice for name, choice in choices.columns.items()}
    names, sample = [canonical_name(name) for name in log.columns], _sample(log)
    taken = {header.position(name) for name in (label.name, choices.time) if name}
    why_ignored = {}
    ids, numbers, bags, row_ids, spaces = [], [], list[BagColumn](), [], {}
    # In an order of their own, so that the file's does not change the model.
    for column, name in sorted(enumerate(names), key=lambda pair: counting_order(pair[1])):
        if column in taken or not name:
            continue
        choice = chosen.get(column, ColumnChoice())
        guess = _decide(log, column, choice, sample[column])
        why_ignored[column] = f"ignored, as {guess.why}"
        if guess.role == "id":
            ids.append(name)
        elif guess.role == "number":
            numbers.append(DenseColumn(name=name))
        elif guess.role == "bag":
            bags.append(_bag(log.columns[column], choice, sample[column], len(bags)))
        elif guess.why == IDENTIFIES_ROWS:
            row_ids.append(name)
        if choice.keys_of:
            spaces[name] = _key_space(log, column, guess.role, chosen)
    if not ids and not bags:
        raise HotrowError(
            f"{log.files[0]}: found no column of ids, expected at least one; "
            'give one the role "id" in a --schema file'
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


def keep_roles(log: Log, choices: Choices, encoding: Encoding) -> Roles:
    """Those of a model that trains further."""
    if choices.label and (label := _label_of(log, choices.label)) != encoding.label:
        raise HotrowError(f"--label: found {label}, expected {encoding.label}, which the model has")
    kept = {log.header.position(name): "id" for name in encoding.id_columns}
    kept |= {log.header.position(column.name): "number" for column in encoding.dense_columns}
    kept |= {log.header.position(bag.name): "bag" for bag in encoding.bag_columns}
    for name, choice in choices.columns.items():
        role = kept.get(column := log.header.position(name), "ignore")
        is_taken = column in [
            log.header.position(n) for n in (encoding.label.name, choices.time) if n
        ]
        if choice.role not in (None, role) and not is_taken:
            raise HotrowError(
                f"columns.{name}: found {choice.role}, expected {role}, which the model has"
            )
    return _described(log, encoding, choices.time, {})
