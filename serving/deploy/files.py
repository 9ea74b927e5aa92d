"""Writes a deployment's folder from templates."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from importlib.resources import files
from pathlib import Path

from hotrow.common.atomic import replacing_folder

_MARKER = ".hotrow-deploy"
_CONDITION = re.compile(r"^@@if (\w+)@@\n(.*?)^@@end@@\n", re.M | re.S)


def writing_deployment(folder: Path, names: list[str]) -> AbstractContextManager[Path]:
    """Replace only a folder that an earlier run wrote, and to which nothing has been added."""
    return replacing_folder(folder, [_MARKER, *names] if (folder / _MARKER).exists() else [])


def fill(folder: Path, names: list[str], values: Mapping[str, object]) -> None:
    """Copy these templates, with a value in place of each @@name@@.

    The lines between `@@if name@@` and `@@end@@` are kept only if that value is true.
    """
    (folder / _MARKER).touch()
    for name in names:
        template = (files(__package__) / "templates" / f"{name}.in").read_text(encoding="utf-8")
        text = _CONDITION.sub(lambda found: found[2] if values[found[1]] else "", template)
        text = re.sub(r"@@(\w+)@@", lambda found: str(values[found[1]]), text)
        (folder / name).write_text(text, encoding="utf-8")
        if text.startswith("#!"):
            (folder / name).chmod(0o755)
