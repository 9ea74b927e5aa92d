"""Divides a ranking model's columns between its two sides, each of which has inputs of its own.

The item side is the candidate's id and the columns that a catalogue joins on it. All other columns
are shared by the rows of a request.
"""

from collections.abc import Collection
from typing import TypeVar

from hotrow.bundle.signature import Arrays
from hotrow.features.encoding.schema import Schema

KEY_INPUT, DENSE_INPUT = "categorical_features", "numerical_features"
CANDIDATE_INPUT = "candidate"
_ITEM_PREFIX = "item_"

S = TypeVar("S", bound=Schema)


def with_only(schema: S, columns: Collection[str]) -> S:
    """Return a schema that reads only these columns, and gives each the same values as before."""
    kept = {
        "id_columns": [name for name in schema.id_columns if name in columns],
        "bag_columns": [bag for bag in schema.bag_columns if bag.name in columns],
        "dense_columns": [column for column in schema.dense_columns if column.name in columns],
        "item_columns": [name for name in schema.item_columns if name in columns],
    }
    return schema.model_copy(update=kept)


def request_side(schema: S) -> S:
    """Keep the columns that a request sends, which are all but the catalogue's."""
    if not schema.item_columns:
        return schema
    return with_only(schema, set(schema.feature_names) - set(schema.item_columns))


def shared_side(schema: S) -> S:
    return with_only(schema, set(schema.feature_names) - {schema.candidate, *schema.item_columns})


def item_side(schema: S) -> S:
    return with_only(schema, {schema.candidate or "", *schema.item_columns})


def input_of_each_column(schema: Schema) -> dict[str, list[str]]:
    """For the matrix of ids and that of numbers, name the input that takes each of its columns."""

    def input_of(column: str, matrix: str) -> str:
        if column == schema.candidate:
            return CANDIDATE_INPUT
        return _ITEM_PREFIX + matrix if column in schema.item_columns else matrix

    return {
        KEY_INPUT: [input_of(name, KEY_INPUT) for name in schema.id_columns],
        DENSE_INPUT: [input_of(column.name, DENSE_INPUT) for column in schema.dense_columns],
    }


def input_names(schema: Schema) -> list[str]:
    ids, numbers = input_of_each_column(schema).values()
    return list(dict.fromkeys([*ids, *(bag.input for bag in schema.bag_columns), *numbers]))


def split_sides(schema: Schema, inputs: Arrays) -> Arrays:
    """Divide the matrices of ids and of numbers among the inputs. A bag has its own already."""
    if schema.candidate is None:
        return inputs
    owners, divided = input_of_each_column(schema), {}
    for matrix, array in inputs.items():
        if matrix not in owners:
            divided[matrix] = array
        for name in dict.fromkeys(owners.get(matrix, ())):
            columns = [n for n, owner in enumerate(owners[matrix]) if owner == name]
            divided[name] = array.take(columns[0] if name == CANDIDATE_INPUT else columns, axis=1)
    return divided
