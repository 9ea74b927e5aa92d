"""`hotrow.load`: opens a bundle, picks its runtime, and adds the tokeniser of a text model."""

import os
from typing import get_args

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.trust import granted
from hotrow.common.errors import HotrowError
from hotrow.features.encoding.raw_columns import with_raw_columns
from hotrow.serving.runtimes.base import Precision, Runtime, RuntimeName
from hotrow.serving.runtimes.choice import choose_runtime
from hotrow.text.description import Description
from hotrow.text.model import TextModel


def _check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise HotrowError(f"{option}: found {value!r}, expected one of {list(choices)}")


def load(
    bundle: str | os.PathLike[str],
    runtime: RuntimeName = "auto",
    *,
    device: int | None = None,
    precision: Precision | None = None,
    raw_columns: bool = False,
    trust_engine: bool = False,
    trust_stores: bool = False,
) -> Runtime:
    """Load a bundle for scoring in this process.

    With "auto", the runtime is the first that works of tensorrt, torch on a GPU and onnxruntime,
    and the choice is logged with its reason. A runtime asked for by name never falls back.

    `device` is a GPU's number, by default the first of the bundle's `deployed_device_list`.
    `precision` defaults to the engine's under tensorrt and to "fp32" otherwise. "fp16", "bf16" and
    "fp8" need the torch runtime, or an engine built in that precision, and "fp8" needs the
    calibration that `hotrow engine` stores. `trust_engine` allows an engine that was built
    elsewhere to run. `trust_stores` allows the bundle to use the Redis, RocksDB or Kafka that it
    names.

    With `raw_columns`, a model from `hotrow train` takes its log's columns in place of keys.
    """
    _check_choice("runtime", runtime, get_args(RuntimeName))
    _check_choice("precision", precision or "fp32", get_args(Precision))
    opened = Bundle.open(bundle, granted(engine=trust_engine, stores=trust_stores))
    opened.check_stores_allowed()
    raw = with_raw_columns(opened) if raw_columns else opened
    chosen = choose_runtime(raw, runtime, device, precision)
    description = Description.of(opened.folder)
    return TextModel(opened, description, chosen) if description else chosen
