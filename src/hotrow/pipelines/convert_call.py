"""`hotrow.convert`: checks its arguments, and converts a file or a model in this process."""

import functools
import numbers
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hotrow.bundle.bundle import MAX_BATCH
from hotrow.bundle.narrow_rows import as_storage
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.importers.live import Exported
from hotrow.pipelines.convert import (
    ConvertOptions,
    ConvertReport,
    convert_into,
    convert_live_model,
    convert_model,
    stub_names,
)

FilePath = str | os.PathLike[str]


def optional_path(value: FilePath | None) -> Path | None:
    return None if value is None else Path(value)


def _check_range(name: str, value: Any, kind: type, lowest: int, highest: int) -> None:
    if value is not None and not (isinstance(value, kind) and lowest <= value <= highest):  # type: ignore[operator]
        noun = "a whole number" if kind is numbers.Integral else "a number"
        raise HotrowError(f"{name}: found {value!r}, expected {noun} from {lowest} to {highest:,}")


def is_instance(model: object, module: str, name: str) -> bool:
    """A framework that has not been imported cannot have made the model."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def exporter(
    model: Any,
    example_inputs: Any,
    options: ConvertOptions,
    free_axes: Mapping[str, Sequence[int]],
    unread: Collection[str] = (),
) -> Callable[[Path], Exported]:
    """`unread` names the tables whose rows the export does not need."""
    if is_instance(model, "keras", "Layer"):
        from hotrow.graph_surgery.importers.keras_model import export_keras_model

        if options.checkpoint:
            raise HotrowError("checkpoint goes with a PyTorch model; use Keras's load_weights")
        return functools.partial(export_keras_model, model, example_inputs, free_axes=free_axes)
    if is_instance(model, "torch.export", "ExportedProgram"):
        raise HotrowError("pass the module itself, or save the program with torch.export.save")
    if not is_instance(model, "torch.nn", "Module"):
        raise HotrowError(
            f"model: found {type(model).__name__}, expected a PyTorch or Keras model, or a path"
        )
    from hotrow.graph_surgery.importers.pytorch.tracing import export_module

    if example_inputs is None:
        raise HotrowError("a PyTorch module needs example_inputs, the arguments of one call")
    return functools.partial(
        export_module,
        model,
        example_inputs,
        checkpoint=options.checkpoint,
        attached=stub_names(options),
        free_axes=free_axes,
        unread=unread,
    )


def convert(
    model: Any,
    example_inputs: Any = None,
    out: FilePath | None = None,
    *,
    checkpoint: FilePath | None = None,
    free_axes: Mapping[str, Sequence[int]] | None = None,
    min_rows: int = 1000,
    table: Mapping[str, FilePath] | None = None,
    tables_from: FilePath | None = None,
    storage: str | Mapping[str, str] | None = None,
    hps_config: FilePath | None = None,
    dry_run: bool = False,
    fuse: bool = True,
    cache_fraction: float | None = None,
    max_batch: int | None = None,
    independent_rows: bool | None = None,
    table_copies: bool = True,
    shared: str | Sequence[str] = (),
    items: FilePath | None = None,
    item_key: str | None = None,
    data: FilePath | None = None,
    discard_updates: bool = False,
) -> ConvertReport:
    """Write a model as the bundle `out`, and check that the bundle gives the model's scores.

    `model` is a PyTorch or TorchRec module, a Keras model, or any path that `hotrow convert` takes.
    It is not changed. `example_inputs` are the arguments of one call: a tuple of them, a dict of
    keywords, or the only argument. A path, and a Keras model with `keras.Input`s, need none.

    The first axis of each input is free, and `free_axes` frees others, as in `{"history": [1]}`.
    `checkpoint` has the weights of a PyTorch model, which may then be on the meta device.
    `storage` is a type for all tables, or a dict of types by name, with "" for the rest. The other
    keywords are the options of `hotrow convert`, and printing the result gives its report.
    """
    _check_range("min_rows", min_rows, numbers.Integral, 1, 2**63 - 1)
    _check_range("max_batch", max_batch, numbers.Integral, 1, MAX_BATCH)
    _check_range("cache_fraction", cache_fraction, numbers.Real, 0, 1)
    if out is None and not dry_run:
        raise HotrowError("give out=BUNDLE, or dry_run=True")
    names = shared.split(",") if isinstance(shared, str) else shared
    storages = storage if isinstance(storage, Mapping) else {"": storage} if storage else {}
    options = ConvertOptions(
        min_rows=min_rows,
        fuse=fuse,
        cache_fraction=None if cache_fraction is None else float(cache_fraction),
        max_batch=max_batch and int(max_batch),
        tables={name: Path(folder) for name, folder in (table or {}).items()},
        tables_from=optional_path(tables_from),
        hps_config=optional_path(hps_config),
        independent_rows=independent_rows,
        table_copies=table_copies,
        shared=[name.strip() for name in names if name.strip()],
        items=optional_path(items),
        item_key=item_key,
        data=optional_path(data),
        checkpoint=optional_path(checkpoint),
        storage={name: as_storage(each) for name, each in storages.items()},
    )
    target = None if dry_run else optional_path(out)
    if not isinstance(model, str | os.PathLike):
        export = exporter(model, example_inputs, options, free_axes or {})
        return convert_live_model(export, target, options, discard_updates=discard_updates)
    if free_axes:
        raise HotrowError(f"free_axes goes with a live model, but {model} has its axes already")
    if target is None:
        return convert_into(Path(model), None, Path(model), options)
    return convert_model(Path(model), target, options, discard_updates=discard_updates)
