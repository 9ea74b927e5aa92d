"""A text ensemble's first or last step. It runs under NumPy 1, so it imports little of hotrow."""

from pathlib import Path
from typing import Any

from hotrow.bundle.file_names import TEXT
from hotrow.serving.triton.stub.base import Backend
from hotrow.text.description import Description
from hotrow.text.steps import AnswerStep, TokeniseStep


class TritonPythonModel(Backend):
    def open(self, arguments: dict[str, str], config: dict[str, Any], view: Path) -> None:
        description = Description.read(view / TEXT)
        if arguments["model_name"].endswith(".tokenise"):
            neighbours = config["max_batch_size"] if "dynamic_batching" in config else 0
            self._model = TokeniseStep(view, description, neighbours)
        else:
            self._model = AnswerStep(view, description)
