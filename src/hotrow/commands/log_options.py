"""Options of the commands that read a log."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from hotrow.features.readers.log import Log

Separator = Annotated[
    str | None, typer.Option(metavar="CHAR", help="Between cells, if the guess is wrong; or tab.")
]
Decimal = Annotated[
    Literal["point", "comma"] | None,
    typer.Option(help="The decimal mark, where the numbers leave it open."),
]
TextEncoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of text that is neither UTF-8 nor UTF-16.")
]
Join = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Add this file's columns, matched on its first. Repeatable."),
]
SkipBadRows = Annotated[
    bool, typer.Option("--skip-bad-rows", help="Count and save unreadable rows, and carry on.")
]


def open_log(
    path: Path, separator: Separator, decimal: Decimal, encoding: TextEncoding, join: Join
) -> "Log":
    from hotrow.features.readers.log import Log, Spelling

    spelling = Spelling(
        "\t" if separator in ("tab", "\\t") else separator,
        None if decimal is None else "." if decimal == "point" else ",",
        encoding,
    )
    return Log.open(path, spelling, join or [])
