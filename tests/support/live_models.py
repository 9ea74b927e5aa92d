"""Converts live PyTorch modules within the test's process, which is quicker than hotrow.convert."""

import numpy as np
import torch

import hotrow
from hotrow.graph_surgery.importers.pytorch.tracing import export_module
from support.graphs import to_bundle


def export(model, example, folder, checkpoint=None, free_axes=None):
    (folder / "exported").mkdir(exist_ok=True)
    options = {"checkpoint": checkpoint, "attached": (), "free_axes": free_axes or {}}
    return export_module(model, example, folder / "exported", **options)


def bundle_of(model, example, folder, **options):
    exported = export(model, example, folder, **options)
    return to_bundle(exported.path, folder / "bundle", exported_tables=exported.tables)


def assert_scores(bundle, request, expected, tolerance=1e-5):
    """`expected` is the only output, or the outputs by name."""
    expected = {"output_0": expected} if isinstance(expected, torch.Tensor) else expected
    for runtime in ("onnxruntime", "torch"):
        found = hotrow.load(bundle, runtime).predict(request)
        assert list(found) == list(expected)
        for name, tensor in expected.items():
            wanted = tensor.detach().numpy()
            np.testing.assert_allclose(found[name], wanted, tolerance, tolerance, strict=True)
