"""Reads JSON files into validated, immutable objects."""

import json
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError

_LONGEST_QUOTE = 60
# plugin/core/base/json_field.cpp has the same two limits.
_MOST_BYTES, _MOST_DEPTH = 64 << 20, 64


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"found {name}, expected a finite number")


def _check_depth(value: Any) -> Any:
    level = [value]
    for _ in range(_MOST_DEPTH):
        children: list[Any] = []
        for each in level:
            if isinstance(each, dict):
                children += each.values()
            elif isinstance(each, list):
                children += each
        level = children
    if any(isinstance(each, dict | list) for each in level):
        raise RecursionError
    return value


def _describe(problem: Mapping[str, Any]) -> str:
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"]).lstrip(".")
    if problem["type"] == "missing":
        detail = "this required key is missing"
    elif problem["type"] == "value_error":
        detail = str(problem["ctx"]["error"])
    else:
        found = json.dumps(problem["input"])
        if "{" in found:  # An object may hold a password, so it is not quoted.
            found = "an object" if found[0] == "{" else "a value that holds an object"
        shown = found if len(found) <= _LONGEST_QUOTE else found[:_LONGEST_QUOTE] + "..."
        wanted = problem["msg"].replace("Input should be", "expected")
        if "instance of" in wanted:
            wanted = "expected an object"
        detail = f"found {shown}, {wanted}"
    return f"{place}: {detail}" if place else detail


class Document(BaseModel):
    """Types are strict: "1" is not a number, and 1 is not a boolean. A null counts as absent."""

    model_config = ConfigDict(frozen=True, strict=True, protected_namespaces=())
    NEWEST_VERSION: ClassVar[int | None] = None

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        version = data.get("format_version")
        if cls.NEWEST_VERSION and isinstance(version, int) and version > cls.NEWEST_VERSION:
            raise ValueError(
                f"format_version: found {version}, expected at most {cls.NEWEST_VERSION}; "
                "upgrade hotrow"
            )
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def parse(cls, text: str | bytes, source: object) -> Self:
        try:
            if isinstance(text, bytes):
                text = text.decode(json.detect_encoding(text))
            return cls.model_validate(
                _check_depth(json.loads(text, parse_constant=_refuse_constant))
            )
        except ValidationError as error:
            raise HotrowError(f"{source}: {_describe(error.errors()[0])}") from None
        except UnicodeDecodeError:
            raise HotrowError(f"{source}: not valid JSON: expected UTF-8 or UTF-16 text") from None
        except RecursionError:
            raise HotrowError(
                f"{source}: found deeper nesting, expected at most {_MOST_DEPTH} levels"
            ) from None
        except ValueError as error:
            raise HotrowError(f"{source}: not valid JSON: {error}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            status = path.stat()
            # Reading a named pipe or a device might never finish.
            if not stat.S_ISREG(status.st_mode):
                raise HotrowError(f"{path}: expected a regular file")
            if status.st_size > _MOST_BYTES:
                raise HotrowError(
                    f"{path}: found {status.st_size} bytes of JSON, expected at most {_MOST_BYTES}"
                )
            return cls.parse(path.read_bytes(), path)
        except OSError as error:
            raise HotrowError(f"{path}: cannot open: {error.strerror}") from None

    @property
    def holds_a_secret(self) -> bool:
        return False

    def write(self, path: Path) -> None:
        with replacing_file(path) as draft:
            draft.touch(0o600 if self.holds_a_secret else 0o666)
            draft.write_text(self.model_dump_json(indent=2, exclude_unset=True) + "\n")
