"""The `hotrow` command. Each subcommand imports its heavy dependencies only when it runs."""

import gc
import importlib
import logging
import pkgutil
import sys
import warnings
from typing import Annotated

import typer

from hotrow import commands
from hotrow.common.errors import HotrowError
from hotrow.common.logs import log_to_console

logger = logging.getLogger(__name__)

app = typer.Typer(
    help="Exact, fast serving of recommenders whose embedding tables outgrow GPU memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Each module has either a function with the module's name, or an `app` with subcommands.
for found in pkgutil.iter_modules(commands.__path__):
    module = importlib.import_module(f"{commands.__name__}.{found.name}")
    if hasattr(module, "app"):
        app.add_typer(module.app, name=found.name)
    elif hasattr(module, found.name):
        app.command()(getattr(module, found.name))


@app.callback()
def _set_log_level(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log details too.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Log only problems.")] = False,
) -> None:
    if verbose:
        log_to_console(logging.DEBUG)
    elif quiet:
        log_to_console(logging.WARNING)


def main() -> None:
    log_to_console(logging.INFO)
    warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
    try:
        app(prog_name="hotrow")
    except HotrowError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.filename:
            sys.exit(f"error: {error.filename}: {error.strerror}")
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: out of host memory")
    finally:
        # Otherwise the interpreter's last collections walk every object of every library.
        gc.freeze()
