"""Converts the models of torch-rechub and TorchRec, and keeps PyTorch's scores beside each bundle.

`python tests/support/zoo.py build/zoo` writes them all, for a GPU machine without those packages.
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import hotrow
from hotrow.bundle.bundle import Bundle

CONVERTED = [
    *("AFM", "AutoInt", "BST", "DCN", "DCNv2", "DCNMix", "DeepFFM", "FatDeepFFM", "DeepFM", "DIN"),
    *("EDCN", "FiBiNet", "WideDeep", "AITM", "ESMM", "MMOE", "PLE", "SharedBottom", "ComirecDR"),
    *("ComirecSA", "DSSM", "FaceBookDSSM", "GRU4Rec", "SINE", "STAMP", "YoutubeDNN", "HLLM"),
    *("HSTU", "RQVAE", "TIGER", "DLRM", "DLRM_DCN"),
]
BATCHES = (2, 37)


def build(name):
    """Return the model, and a function from a number of rows to the arguments of a call."""
    import torch

    torch.manual_seed(0)
    if name.startswith("DLRM"):
        from support import torchrec_models

        return torchrec_models.BUILDERS[name](), lambda n: torchrec_models.arguments_for(n, n)
    from support import rechub_models

    return rechub_models.BUILDERS[name](), lambda n: rechub_models.arguments_for(name, n, n)


def scores(model, arguments):
    import torch

    with torch.no_grad():
        takes_a_dict = "user" in arguments
        results = model.eval()(arguments) if takes_a_dict else model.eval()(**arguments)
    if not isinstance(results, Mapping):
        results = results if isinstance(results, tuple) else [results]
        results = {f"output_{at}": result for at, result in enumerate(results)}
    return {name: result.numpy() for name, result in results.items()}


def write(name, folder):
    model, arguments_for = build(name)
    report = hotrow.convert(model, arguments_for(4), out=folder / "bundle", min_rows=1)
    for rows in BATCHES:
        inputs = Bundle.open(folder / "bundle").manifest.conform(arguments_for(rows))
        np.savez(folder / f"inputs{rows}.npz", **inputs)
        np.savez(folder / f"scores{rows}.npz", **scores(model, arguments_for(rows)))
    return report


def check(folder, runtime, tolerance):
    for rows in BATCHES:
        expected = dict(np.load(folder / f"scores{rows}.npz"))
        for _ in range(2):  # On a GPU, a shape that recurs is captured.
            found = runtime.predict(dict(np.load(folder / f"inputs{rows}.npz")))
            assert list(found) == list(expected)
            for name, array in expected.items():
                np.testing.assert_allclose(found[name], array, tolerance, tolerance, strict=True)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)
    for each in CONVERTED:
        write(each, Path(sys.argv[1], each))
