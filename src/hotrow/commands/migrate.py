"""`hotrow migrate`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.convert import DiscardUpdates, IndependentRows
from hotrow.commands.options import Precision, named_paths
from hotrow.common.errors import HotrowError


def _parse_graphs(values: list[str], models: list[str]) -> dict[str, Path]:
    """Parse --onnx. A value may omit its model's name if there is only one model."""
    if len(models) == 1:
        values = [value if "=" in value else f"{models[0]}={value}" for value in values]
    graphs = named_paths("--onnx", values)
    for name in graphs:
        if name not in models:
            raise HotrowError(f"--onnx: found no TensorRT plan named {name} to migrate")
    return graphs


def migrate(
    repository: Annotated[
        Path, typer.Argument(metavar="REPOSITORY", help="A Triton model repository made for HPS.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The folder to write the bundles in.")
    ],
    onnx: Annotated[
        list[str] | None,
        typer.Option(metavar="[MODEL=]FILE", help="The graph that a model's plan was built from."),
    ] = None,
    hps_config: Annotated[
        Path | None, typer.Option(help="The HPS JSON, if it is not where the graph says.")
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help="Migrate only this model.")] = None,
    precision: Precision = "fp32",
    engine: Annotated[bool, typer.Option(help="Rebuild each plan.")] = True,
    independent_rows: IndependentRows = None,
    discard_updates: DiscardUpdates = False,
) -> None:
    """Turn a Triton repository made for HPS into bundles with the same names and batching."""
    from hotrow.common.atomic import check_outside
    from hotrow.pipelines.migrate import choose_plans, migrate_model
    from hotrow.serving.triton.repository.migration import HpsTritonModel

    check_outside(out, repository)
    models = HpsTritonModel.all_in(repository)
    for old in models:
        if old.kind == "hps":
            print(f"left {old.name}: serve its tables with `hotrow serve --hps-config FILE`")
        elif old.kind != "tensorrt":
            print(f"left {old.name}: it is a model of {old.kind}, not a TensorRT plan")
    plans = choose_plans(repository, models, model or [])
    graphs = _parse_graphs(onnx or [], [old.name for old in plans])
    # Find every graph first, so that a missing one fails before anything is written.
    graphs = {old.name: graphs.get(old.name) or old.graph() for old in plans}

    for old in plans:
        done = migrate_model(
            old,
            graphs[old.name],
            out,
            hps_config=hps_config,
            precision=precision,
            builds_engine=engine,
            independent_rows=independent_rows,
            discard_updates=discard_updates,
        )
        print(done.report)
        for key in old.not_carried():
            print(f"not carried over from {old.name}: {key}")
        plan = ""
        if done.engine:
            plan = f", with a plan by {done.engine.flavour} {done.engine.version}"
        print(f"wrote {done.folder}{plan}")
        command = f"hotrow verify {done.folder} --url HOST:PORT"
        if done.uses_stores:
            command += " --trust-stores"
        print(f"  compare it with the old server: {command}")
