"""A text model in Triton: an ensemble of a tokeniser, the model, and what makes its answers.

Each version has steps of its own, so that a request never meets those of two versions.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from hotrow.bundle.signature import Signature
from hotrow.serving.triton.repository.deployment import Deployment
from hotrow.serving.triton.repository.model_config import (
    interface,
    model_config,
    parameter_lines,
    quoted,
)
from hotrow.text.description import POOLED

STRINGS_ENVIRONMENT = "strings"
"""In the folder of the ensemble's version."""


def steps_of(deployment: Deployment, version: int) -> list[Deployment]:
    """None, unless it is a text model."""
    if (text := deployment.text) is None:
        return []
    outer, inner = text.signature, text.token_signature

    def step(role: str, signature: Signature) -> Deployment:
        name = f"{deployment.name}.{version}.{role}"
        own = dataclasses.replace(deployment, name=name, signature=signature)
        if role == "model":
            return own
        # Waiting for a batch pays only in front of the model.
        settings = own.settings.changed(queue_delay_us=0, preferred_batch_sizes=[])
        return dataclasses.replace(own, executor="strings", gpus=[], settings=settings)

    steps = [
        step("tokenise", Signature(inputs=outer.inputs, outputs=[*inner.inputs, *text.notes])),
        step("model", inner),
    ]
    if text.task != "embed":  # An embedding's pooling and normalisation are in the graph.
        contexts = [spec for spec in outer.inputs if spec.name == "context"]
        needed = [*inner.outputs, *text.notes, *contexts]
        steps.append(step("answer", Signature(inputs=needed, outputs=outer.outputs)))
    return steps


def step_config(
    step: Deployment, of: Deployment, version: int, view: Path, **parameters: str
) -> str:
    """`parameters` are for the model's step."""
    if step.executor == "strings":
        place = f"$$TRITON_MODEL_DIRECTORY/../{of.name}/{version}/{STRINGS_ENVIRONMENT}"
        parameters = {"EXECUTION_ENV_PATH": place}
    return model_config(step, version, view, **parameters)


def _scheduling(deployment: Deployment, version: int) -> Iterator[str]:
    yield "ensemble_scheduling {"
    for step in steps_of(deployment, version):
        yield f"  step {{ model_name: {quoted(step.name)} model_version: {version}"
        for side, specs in (("input", step.signature.inputs), ("output", step.signature.outputs)):
            for spec in specs:
                tensor = "embedding" if spec.name == POOLED else spec.name
                yield f'    {side}_map {{ key: "{spec.name}" value: "{tensor}" }}'
        yield "  }"
    yield "}"


def front_config(deployment: Deployment, version: int, view: Path, **parameters: str) -> str:
    """The config.pbtxt of the model that clients call, be it an ensemble or not."""
    if deployment.text is None:
        return model_config(deployment, version, view, **parameters)
    lines = [
        *interface(deployment, version, 'platform: "ensemble"'),
        *_scheduling(deployment, version),
        *parameter_lines(deployment, view, {}),
    ]
    return "\n".join(lines) + "\n"
