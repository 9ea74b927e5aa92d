"""The `hotrow` command. Each subcommand imports its heavy dependencies only when it runs."""

import sys
import warnings

import typer

from hotrow.commands import bench, config, convert, demo, engine, score, serve, train, verify
from hotrow.common.errors import HotrowError

app = typer.Typer(
    help="Exact, fast serving of recommenders whose embedding tables outgrow GPU memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    train.train,
    convert.convert,
    engine.engine,
    verify.verify,
    serve.serve,
    score.score,
    bench.bench,
):
    app.command()(command)
app.add_typer(config.app, name="config")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="hotrow")
    except HotrowError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except MemoryError:
        sys.exit("error: out of host memory")
