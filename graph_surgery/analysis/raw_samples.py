"""Turns made-up inputs of a graph into the raw ones that its bundle takes, such as strings."""

import numpy as np

from hotrow.bundle.bundle import Manifest
from hotrow.bundle.signature import Arrays

EDGE_STRINGS = ("", " a ", "0", "[UNK]", "é\u4e2d", *("x" * size for size in (7, 13, 29, 61, 200)))
"""Unknown ids, of every length that FarmHash treats in its own way."""
_DISTINCT_IDS = 1 << 16


def raw_sample(manifest: Manifest, inputs: Arrays) -> Arrays:
    """Keys cannot be turned back into strings, so the strings are drawn anew in the same shapes."""
    random, specs = np.random.default_rng(0), {spec.name: spec for spec in manifest.inputs}
    raw = dict(inputs)
    for encoded in (each for each in manifest.encoded_inputs if each.sources):
        spec, functions = specs[encoded.name], [source.function for source in encoded.sources]
        drawn = inputs[spec.name]
        if drawn.ndim > len(spec.shape):
            drawn = drawn[..., functions.index("copy") if "copy" in functions else 0]
        if encoded.examples:
            drawn = random.choice(np.array(encoded.examples, object), drawn.shape)
        elif "copy" not in functions:
            drawn = random.integers(_DISTINCT_IDS, size=drawn.shape)
            drawn = drawn.astype(str) if spec.dtype == "string" else drawn
        raw[spec.name] = np.asarray(drawn).astype(spec.numpy_dtype)
    return raw
