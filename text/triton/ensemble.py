"""A text model in Triton: an ensemble of a tokeniser, the model, and a post-processing step.

Each version has steps of its own, so that a request never passes through the steps of two versions.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from hotrow.bundle.bundle import Bundle
from hotrow.bundle.signature import Arrays, Signature
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.strings_environment import (
    STRINGS_ENVIRONMENT,
    write_strings_environment,
)
from hotrow.text.description import POOLED, Description
from hotrow.text.samples import sample_inputs

_MAX_SAMPLE_TEXTS = 1024


@dataclass(frozen=True)
class TextEnsemble:
    description: Description

    @property
    def signature(self) -> Signature:
        return self.description.signature

    @property
    def why_no_plan(self) -> str:
        return "generation runs the graph in a loop" if self.description.task == "generate" else ""

    def sample_inputs(self, data: Path | None = None) -> Arrays:
        if data is None:
            return sample_inputs(self.description)
        from hotrow.text.files import read_texts  # A server need not load the file readers.

        return read_texts(data, self.description.input_names, _MAX_SAMPLE_TEXTS)

    def steps(self, deployment: Deployment, version: int) -> list[Deployment]:
        text = self.description
        outer, inner = text.signature, text.token_signature
        tokenise = Signature(inputs=outer.inputs, outputs=[*inner.inputs, *text.side_inputs])
        model = dataclasses.replace(
            deployment,
            name=f"{deployment.name}.{version}.model",
            signature=inner,
            ensemble=None,
            python_module="hotrow.text.triton.model_step",
            ensemble_names={POOLED: "embedding"},
        )
        steps = [_string_step(deployment, version, "tokenise", tokenise), model]
        if text.task != "embed":  # An embedding's pooling and normalisation are in the graph.
            contexts = [spec for spec in outer.inputs if spec.name == "context"]
            answer = Signature(
                inputs=[*inner.outputs, *text.side_inputs, *contexts], outputs=outer.outputs
            )
            steps.append(_string_step(deployment, version, "answer", answer))
        return steps

    def write_files(self, folder: Path) -> None:
        write_strings_environment(folder / STRINGS_ENVIRONMENT)


def _string_step(ensemble: Deployment, version: int, role: str, signature: Signature) -> Deployment:
    environment = f"$$TRITON_MODEL_DIRECTORY/../{ensemble.name}/{version}/{STRINGS_ENVIRONMENT}"
    return dataclasses.replace(
        ensemble,
        name=f"{ensemble.name}.{version}.{role}",
        signature=signature,
        executor="python",
        gpus=[],
        # Waiting for a batch pays only in front of the model.
        settings=ensemble.settings.changed(queue_delay_us=0, preferred_batch_sizes=[]),
        ensemble=None,
        python_module="hotrow.text.triton.string_step",
        parameters={"EXECUTION_ENV_PATH": environment},
    )


def text_ensemble_of(bundle: Bundle) -> TextEnsemble | None:
    description = Description.of(bundle.folder)
    return TextEnsemble(description) if description else None
