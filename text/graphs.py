"""Exports a Hugging Face model to ONNX, with dynamic axes for the batch and the tokens."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from hotrow.common.errors import wrapping_errors
from hotrow.text.description import IDS, MASK, Description
from hotrow.text.model import PAST, PAST_MASK, PRESENT
from hotrow.text.source import SourceText

_OPSET = 18


class _Encoder(torch.nn.Module):
    def __init__(self, source: SourceText, names: list[str]) -> None:
        super().__init__()
        self.model, self._task, self._names = source.model, source.task, names

    def forward(self, *tensors: Tensor) -> Any:
        # A question's windows are an axis of their own, so that its row stays one row.
        given = {name: x.flatten(0, -2) for name, x in zip(self._names, tensors, strict=True)}
        if self._task == "embed":  # The model's own pooling and normalisation go into the graph.
            return self.model(given)["sentence_embedding"]
        found = self.model(**given)
        if self._task == "classify":
            return found.logits
        return found.start_logits.view_as(tensors[0]), found.end_logits.view_as(tensors[0])


class _Decoder(torch.nn.Module):
    """One decoding step. The KV cache is one tensor: [batch, tokens, layers, 2, heads, width]."""

    def __init__(self, source: SourceText) -> None:
        super().__init__()
        self.model = source.model

    def forward(self, ids: Tensor, mask: Tensor, past: Tensor, past_mask: Tensor) -> Any:
        cache = transformers.DynamicCache()
        for number in range(past.shape[2]):
            keys, values = (past[:, :, number, side].transpose(1, 2) for side in range(2))
            cache.update(keys, values, number)
        positions = (past_mask.sum(1, keepdim=True) + mask.cumsum(1) - 1).clamp(min=0)
        found = self.model(
            input_ids=ids,
            attention_mask=torch.cat([past_mask, mask], 1),
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return found.logits[:, -1], _stacked(cache, past.shape[1])


def _stacked(cache: Any, first: int) -> Tensor:
    """Return the keys and values of the tokens from `first` on, as one tensor."""
    pairs = [torch.stack([x.keys[:, :, first:], x.values[:, :, first:]], 1) for x in cache.layers]
    return torch.stack(pairs, 1).permute(0, 4, 1, 2, 3, 5)


def export_onnx(source: SourceText, description: Description, path: Path) -> None:
    """Write the graph to `path`, and its weights to a file beside it."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    signature, module = description.token_signature, torch.nn.Module()
    names = ["batch", "windows", "tokens"] if source.task == "answer" else ["batch", "tokens"]
    sizes = {"batch": 3, "windows": 2, "tokens": 5}
    outputs = [spec.name for spec in signature.outputs]
    with (
        wrapping_errors(source.name, "export it to ONNX"),
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
    ):
        inputs = {s.name: torch.ones([sizes[n] for n in names]).long() for s in signature.inputs}
        axes = {name: dict(enumerate(names)) for name in inputs}
        if source.task == "generate":
            warm = source.model(torch.ones(sizes["batch"], 4).long(), use_cache=True)
            past = _stacked(warm.past_key_values, 0).contiguous()
            inputs |= {PAST: past, PAST_MASK: torch.ones(past.shape[:2]).long()}
            axes |= {name: {0: "batch", 1: "past"} for name in (PAST, PAST_MASK)}
            assert list(inputs) == [IDS, MASK, PAST, PAST_MASK]
            module, outputs = _Decoder(source), ["logits", PRESENT]
            free: Any = tuple(axes.values())
        else:
            module, free = _Encoder(source, list(inputs)), (tuple(axes.values()),)
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=free,
            opset_version=_OPSET,
            dynamo=True,
            external_data=True,
            verbose=False,
        )
