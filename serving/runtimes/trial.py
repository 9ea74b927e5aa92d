"""A trial run, which keeps a model whose weights have diverged from going into service."""

import contextlib
from collections.abc import Sequence

import numpy as np

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError
from hotrow.graph_surgery.analysis.sample_inputs import draw_inputs
from hotrow.serving.runtimes.base import Precision, Runtime
from hotrow.serving.runtimes.encoding import without_encoder
from hotrow.serving.runtimes.onnxruntime import OnnxRuntime

_ROWS = 32
# A sound model may take the logarithm of a number, or need it to be a probability, and so give NaN
# for one of these ranges. Only a broken one gives NaN for all of them.
_NUMBER_RANGES = [(-1.0, 1.0), (0.1, 0.9), (2.0, 100.0)]


def check_not_all_nan(outputs: Sequence[Arrays]) -> None:
    """Fails if some output held nothing but NaN in every one of these runs."""
    for name in outputs[0] if outputs else ():
        values = np.concatenate([each[name].ravel() for each in outputs])
        if values.dtype.kind == "f" and values.size and np.isnan(values).all():
            raise HotrowError(
                f"the model's output {name} is NaN for every row that was tried; its weights or "
                "tables are not finite, or they overflow its precision"
            )


def try_model(bundle: Bundle, runtime: Runtime) -> None:
    """Score made-up rows whose ids are keys of the tables, and check the scores."""
    random, outputs = np.random.default_rng(0), []
    # A sound model may refuse made-up rows. That says nothing about its weights.
    with contextlib.suppress(HotrowError):
        inputs = draw_inputs(bundle, _ROWS)
        # Ids that travel as floats are whole numbers, and stay as they are.
        numbers = [
            name
            for name, array in inputs.items()
            if array.dtype.kind == "f" and (array != np.round(array)).any()
        ]
        for low, high in _NUMBER_RANGES:
            for name in numbers:
                inputs[name] = random.uniform(low, high, inputs[name].shape)
            outputs.append(runtime.predict(inputs))
    check_not_all_nan(outputs)


def try_on_cpu(bundle: Bundle, runtime: str, precision: Precision | None) -> None:
    """Try a model that will run elsewhere. Only PyTorch can show here that 16 bits overflow."""
    bundle = without_encoder(bundle)
    if runtime != "torch" or precision in (None, "fp32"):
        try_model(bundle, OnnxRuntime(bundle))
        return
    from hotrow.serving.runtimes.torch import open_torch_runtime

    try_model(bundle, open_torch_runtime(bundle, None, precision, compiles=False))
