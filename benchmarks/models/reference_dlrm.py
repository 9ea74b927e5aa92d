"""The reference DLRM as a PyTorch user would write it, and its conversion to a bundle."""

import io
import itertools
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from hotrow.benchmarks.measure.tables import WIDTH, keys_of
from hotrow.bundle.bundle import writing_bundle
from hotrow.bundle.file_names import CONFIG
from hotrow.features.encoding.encoder import DENSE_INPUT, KEY_INPUT
from hotrow.graph_surgery.convert import convert
from hotrow.graph_surgery.importers.export import OPSET, save_whole
from hotrow.hps_config.config import HpsConfig
from hotrow.training.settings import PRESETS

SLOTS, NUMBERS = 26, 13
FP16_TOLERANCE = 5e-3


def mlp(*sizes: int) -> nn.Sequential:
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    for layer in layers:
        # This keeps the activations' scale through the layers, so the scores depend on the rows.
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


class ReferenceDlrm(nn.Module):
    pairs: Tensor

    def __init__(self) -> None:
        super().__init__()
        settings, pairs = PRESETS["reference"], np.flatnonzero(np.tri(SLOTS + 1, k=-1))
        self.register_buffer("pairs", torch.from_numpy(pairs))
        self.bottom = mlp(NUMBERS, *settings.bottom_layers, WIDTH)
        self.top = mlp(WIDTH + len(pairs), *settings.top_layers)
        self.logit = nn.Linear(settings.top_layers[-1], 1)

    def forward(self, rows: Tensor, numbers: Tensor, table: Tensor) -> Tensor:
        return self.score(nn.functional.embedding(rows, table), numbers)

    def score(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        bottom = self.bottom(numbers)
        stack = torch.cat([bottom.unsqueeze(1), vectors], 1)
        products = torch.bmm(stack, stack.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return torch.sigmoid(self.logit(self.top(torch.cat([bottom, products], 1))))


def write_reference_bundle(
    model: ReferenceDlrm, table: Tensor, folder: Path, max_batch: int
) -> None:
    """Write a bundle whose FP16 rows are all cached, with source.onnx beside it.

    Row i gets the key `keys_of(i)`.
    """
    padded = torch.cat([table, torch.zeros(1, WIDTH)])
    example = (torch.zeros(2, SLOTS, dtype=torch.int64), torch.zeros(2, NUMBERS), padded)
    traced = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            model,
            example,
            traced,  # type: ignore[arg-type]
            input_names=[KEY_INPUT, DENSE_INPUT, "embedding"],
            output_names=["output_1"],
            dynamic_axes={name: {0: "batch"} for name in (KEY_INPUT, DENSE_INPUT, "output_1")},
            opset_version=OPSET,
            dynamo=False,
        )
    source, keys = folder.with_name("source.onnx"), keys_of(np.arange(len(table)))
    save_whole(
        onnx.load_from_string(traced.getvalue()), source, {"embedding": (keys, table.numpy())}
    )
    with writing_bundle(folder) as draft:
        convert(source, draft, name="reference", cache_fraction=1.0, max_batch=max_batch)
        config = HpsConfig.read(draft / CONFIG)
        narrow = config.models[0].model_copy(update={"embedding_storage_per_table": ["fp16"]})
        config.model_copy(update={"models": [narrow]}).write(draft / CONFIG)
