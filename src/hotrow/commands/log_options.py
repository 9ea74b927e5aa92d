"""Options of the commands that read a log."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from hotrow.features.readers.log import Log

_DECIMAL_MARKS: dict[str, Literal[".", ","]] = {"point": ".", "comma": ","}

Separator = Annotated[
    str | None,
    typer.Option(
        metavar="CHAR", help="The character between cells, or `tab`. It is detected by default."
    ),
]
Decimal = Annotated[
    Literal["point", "comma"] | None,
    typer.Option(help="The decimal mark, for a log whose numbers are ambiguous."),
]
TextEncoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The text encoding, if not UTF-8 or UTF-16.")
]
Join = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE", help="Join this file to the log on its first column. It may be repeated."
    ),
]
SkipBadRows = Annotated[
    bool, typer.Option("--skip-bad-rows", help="Count and save unreadable rows, and carry on.")
]


def open_log(
    path: Path, separator: Separator, decimal: Decimal, encoding: TextEncoding, join: Join
) -> "Log":
    from hotrow.features.readers.files import ReadOptions
    from hotrow.features.readers.log import Log

    if separator in ("tab", "\\t"):
        separator = "\t"
    mark = _DECIMAL_MARKS[decimal] if decimal else None
    return Log.open(path, ReadOptions(separator, mark, encoding), join or [])
