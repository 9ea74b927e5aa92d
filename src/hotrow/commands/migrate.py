"""`hotrow migrate`."""

from pathlib import Path
from typing import Annotated

import typer

from hotrow.commands.convert import describe
from hotrow.commands.options import Precision, named_paths
from hotrow.common.errors import HotrowError


def migrate(
    repository: Annotated[
        Path, typer.Argument(metavar="REPOSITORY", help="The Triton model repository of HPS.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Gets a bundle for each model.")],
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
) -> None:
    """Turn a Triton repository made for HPS into bundles of the same names and batching."""
    from hotrow.bundle.bundle import SERVING, Bundle, writing_bundle
    from hotrow.common.atomic import check_outside
    from hotrow.graph_surgery.convert import convert, model_name_for
    from hotrow.serving.engine.build import build_engine
    from hotrow.serving.migration import OldModel

    check_outside(out, repository)
    everything = OldModel.all_in(repository)
    plans = [
        old for old in everything if old.kind == "tensorrt" and old.name in (model or [old.name])
    ]
    names = [old.name for old in plans]
    only = f"{names[0]}=" if len(names) == 1 else ""
    graphs = named_paths(
        "--onnx", [given if "=" in given else only + given for given in onnx or []]
    )
    for old in everything:
        if old.kind == "hps":
            print(f"left {old.name}: serve its tables with `hotrow serve --hps-config FILE`")
        elif old.kind != "tensorrt":
            print(f"left {old.name}: it is a model of {old.kind}, not a TensorRT plan")
    unknown = [name for name in (*graphs, *(model or [])) if name not in names]
    if unknown or not plans:
        which = f" named {unknown[0]}" if unknown else ""
        raise HotrowError(f"{repository}: found no TensorRT plan{which}, expected one to migrate")

    for old, graph in [(old, graphs.get(old.name) or old.graph()) for old in plans]:
        settings, folder = old.settings(precision), out / old.name
        with writing_bundle(folder, [graph, repository]) as draft:
            conversion = convert(
                graph,
                draft,
                name=model_name_for(folder),
                min_rows=1000,
                max_batch=settings.max_batch or None,
                hps_config=hps_config,
            )
            old.keep_gpus(draft)
            settings.write(draft / SERVING)
            old.check_interface(bundle := Bundle.open(draft))
            record = build_engine(bundle, precision=precision) if engine else None
        describe(conversion)
        for key in old.not_carried():
            print(f"not carried over from {old.name}: {key}")
        plan = f", with a plan by {record.flavour} {record.version}" if record else ""
        print(f"wrote {folder}{plan}")
        stores = " --trust-stores" * bool(bundle.stores)
        print(f"  compare it with the old server: hotrow verify {folder} --url HOST:PORT{stores}")
