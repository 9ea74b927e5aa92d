"""The value types and the base class that all sections of the HPS JSON share.

These types are the one definition of each key's default, range and aliases. They are exported to
hps.schema.json, which is compiled into the native reader (plugin/core/config/schema.cpp).
"""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from hotrow.common.document import Document

_QUOTED_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def _unquote_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        number = json.loads(value)
    except (ValueError, RecursionError):
        return value
    return number if type(number) in (int, float) else value


def _unquote_boolean(value: Any) -> Any:
    return _QUOTED_BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


# HPS's Triton backend accepts numbers and booleans in quotes, and published files rely on that.
MayBeQuoted = BeforeValidator(_unquote_number)
Flag = Annotated[bool, BeforeValidator(_unquote_boolean)]
Count = Annotated[int, Field(ge=1, le=2**63 - 1)]
Size = Annotated[Count, MayBeQuoted]
Share = Annotated[float, Field(ge=0, le=1), MayBeQuoted]
Seconds = Annotated[float, Field(ge=0, le=1e9), MayBeQuoted]
Milliseconds = Annotated[int, Field(ge=1, le=2**31 - 1), MayBeQuoted]
Text = Annotated[str, Field(min_length=1)]


def with_aliases(**spellings: list[str]) -> tuple[BeforeValidator, WithJsonSchema]:
    """Annotations for a Literal type. Each keyword is a choice, and its value lists the aliases."""
    aliases = {alias: name for name, others in spellings.items() for alias in others}

    def resolve_alias(value: Any) -> Any:
        return aliases.get(value, value) if isinstance(value, str) else value

    schema = {"enum": [*spellings, *aliases], "x-aliases": aliases}
    return BeforeValidator(resolve_alias), WithJsonSchema(schema)


class Section(Document):
    """A JSON object of the configuration. Unknown keys are kept, so that they can be reported.

    A misspelt key or a malformed section may hold a password, so reprs and errors show neither.
    """

    model_config = ConfigDict(extra="allow", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _require_object(cls, data: Any) -> Any:
        if isinstance(data, str | list):
            found = "a string" if isinstance(data, str) else f"a list of {len(data)}"
            raise ValueError(f"found {found}, expected an object")
        return data

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        unknown = self.model_extra or {}
        return (argument for argument in super().__repr_args__() if argument[0] not in unknown)
