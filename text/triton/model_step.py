"""A text ensemble's middle step, from token ids to the graph's outputs."""

import itertools
from pathlib import Path

import numpy as np

from hotrow.bundle.file_names import TEXT
from hotrow.bundle.outputs import Outputs
from hotrow.bundle.signature import Arrays
from hotrow.serving.runtimes.trial import check_not_all_nan
from hotrow.serving.triton.stub import backend
from hotrow.serving.triton.stub.models import BundleModel, warm_up_sizes
from hotrow.text.description import Description
from hotrow.text.model import TokenModel
from hotrow.text.tokens import SHORT_LENGTHS


class _TokenStep(BundleModel):
    def __init__(self, view: Path, device: int | None, parameters: dict[str, str]) -> None:
        super().__init__(view, device, parameters)
        self._text = Description.read(view / TEXT)
        self._model = TokenModel(self.bundle, self._text, self.runtime)

    def predict(self, inputs: Arrays) -> Outputs:
        return Outputs(self._model.predict(inputs))

    def warm_up(self, limit: int) -> None:
        """Run each short length twice, because a shape's CUDA graph is captured when it recurs."""
        specs = self._text.token_signature.inputs
        if self._text.task == "generate":
            limit, lengths = 1, [1]
        else:
            lengths = [min(length, self._text.max_tokens) for length in SHORT_LENGTHS] * 2
        outputs = []
        for rows, length in itertools.product(warm_up_sizes(self.runtime, limit), lengths):
            shape = [rows, *[1] * (len(specs[0].shape) - 2), length]
            outputs.append(self.predict({spec.name: np.ones(shape, spec.dtype) for spec in specs}))
        check_not_all_nan(outputs)


class TritonPythonModel(backend.TritonPythonModel):
    bundle_model = _TokenStep
