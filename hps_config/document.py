"""JSON files read into validated, immutable objects."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from hotrow.common.atomic import replacing_file
from hotrow.common.errors import HotrowError

_LONGEST_QUOTE = 60


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"found {name}, expected a finite number")


def _describe(problem: Mapping[str, Any]) -> str:
    place = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in problem["loc"]).lstrip(".")
    if problem["type"] == "missing":
        detail = "this required key is missing"
    elif problem["type"] == "value_error":
        detail = str(problem["ctx"]["error"])
    else:
        found = json.dumps(problem["input"])
        shown = found if len(found) <= _LONGEST_QUOTE else found[:_LONGEST_QUOTE] + "..."
        wanted = problem["msg"].replace("Input should be", "expected")
        detail = f"found {shown}, {'expected an object' if 'instance of' in wanted else wanted}"
    return f"{place}: {detail}" if place else detail


class Document(BaseModel):
    """Types are strict: "1" is no number and 1 is no boolean. A null counts as absent."""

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
                text = text.decode("utf-8-sig")
            return cls.model_validate(json.loads(text, parse_constant=_refuse_constant))
        except ValidationError as error:
            raise HotrowError(f"{source}: {_describe(error.errors()[0])}") from None
        except UnicodeDecodeError:
            raise HotrowError(f"{source}: not valid JSON: expected UTF-8 text") from None
        except (ValueError, RecursionError) as error:
            raise HotrowError(f"{source}: not valid JSON: {error}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes(), path)
        except OSError as error:
            raise HotrowError(f"{path}: cannot open: {error.strerror}") from None

    def write(self, path: Path) -> None:
        with replacing_file(path) as draft:
            draft.write_text(self.model_dump_json(indent=2, exclude_unset=True) + "\n")
