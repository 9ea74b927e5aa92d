"""Loads a Hugging Face model with its own libraries, to read its settings and get its answers."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from hotrow.bundle.signature import Arrays
from hotrow.common.errors import HotrowError, require, wrapping_errors
from hotrow.text.answers import best_span, label_outputs, span_outputs, strings
from hotrow.text.description import TYPES, Description, Task
from hotrow.text.tokens import NOT_IN_CONTEXT, window_overlap

_HEADS: dict[str, Task] = {
    "ForSequenceClassification": "classify",
    "ForQuestionAnswering": "answer",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
}
_LOADERS = {
    "classify": "AutoModelForSequenceClassification",
    "answer": "AutoModelForQuestionAnswering",
    "generate": "AutoModelForCausalLM",
}
_QUESTION_WINDOW = 384
_NEEDS_TRUST = "it includes code of its own; if you trust that code, pass --trust-remote-code"


def _sentence_modules(name: str) -> list[dict[str, Any]] | None:
    path = Path(name, "modules.json")
    if not Path(name).is_dir():
        hub = require("huggingface_hub", "text")
        try:
            path = Path(hub.hf_hub_download(name, path.name))
        except hub.errors.EntryNotFoundError:
            return None
    return list(json.loads(path.read_bytes())) if path.exists() else None


def _task_of(name: str, config: Any, modules: list[dict[str, Any]] | None) -> Task:
    architectures = config.architectures or []
    heads = [task for end, task in _HEADS.items() if any(a.endswith(end) for a in architectures)]
    if modules and "classify" not in heads:
        return "embed"
    if not heads:
        raise HotrowError(
            f"{name}: found {', '.join(architectures) or 'no architecture'}, expected a model for "
            "sentence embeddings, classification, question answering or generation; "
            "for the mean of an encoder's tokens, pass --task embed"
        )
    return heads[0]


@dataclass(frozen=True)
class SourceText:
    name: str
    task: Task
    model: Any
    tokenizer: Any

    @classmethod
    def load(cls, name: str, task: Task | None = None, trust_remote_code: bool = False) -> Self:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        transformers = require("transformers", "text")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        trust = {"trust_remote_code": trust_remote_code}
        with wrapping_errors(name, "load it as a folder or a Hugging Face model"):
            settings, _ = transformers.PretrainedConfig.get_config_dict(name)
            modules = _sentence_modules(name)
            foreign = [
                m for m in modules or [] if not m["type"].startswith("sentence_transformers.")
            ]
            is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
            if (foreign or ("auto_map" in settings and not is_known)) and not trust_remote_code:
                raise HotrowError(f"{name}: {_NEEDS_TRUST}")
            config = transformers.AutoConfig.from_pretrained(name, **trust)
            task = task or _task_of(name, config, modules)
            if config.is_encoder_decoder:
                raise HotrowError(f"{name}: encoder-decoder models are not supported")
            # Eager attention is what exports to standard operators.
            options = {"attn_implementation": "eager", "dtype": "float32"}
            if task == "embed":
                library = require("sentence_transformers", "text")
                model = library.SentenceTransformer(
                    name, device="cpu", model_kwargs=options, **trust
                )
                tokenizer = model.tokenizer
            else:
                model = getattr(transformers, _LOADERS[task]).from_pretrained(
                    name, **options, **trust
                )
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, **trust)
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise HotrowError(f"{name}: the model needs a fast tokeniser, with a tokenizer.json")
        return cls(name, task, model.eval(), tokenizer)

    @property
    def _encoder(self) -> Any:
        return self.model[0].auto_model if self.task == "embed" else self.model

    @property
    def vocabulary_size(self) -> int:
        return len(self._encoder.get_input_embeddings().weight)

    def describe(self, max_new_tokens: int) -> Description:
        tokenizer, model = self.tokenizer, self.model
        config = self._encoder.config
        limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 2**20))
        values: dict[str, Any] = {
            "format_version": 1,
            "task": self.task,
            "source": Path(self.name).resolve().name if Path(self.name).is_dir() else self.name,
            "max_tokens": min(limit, _QUESTION_WINDOW) if self.task == "answer" else limit,
            "pad_id": tokenizer.pad_token_id or 0,
            "truncation_side": tokenizer.truncation_side,
            "has_token_types": self.task != "generate"
            and TYPES in tokenizer.model_input_names
            and getattr(config, "type_vocab_size", 0) > 1,
        }
        if self.task == "embed":
            values["max_tokens"] = model.max_seq_length
            values["width"] = model.encode([""]).shape[1]
            values["prefix"] = model.prompts.get(model.default_prompt_name) or ""
        elif self.task == "classify":
            values["labels"] = [config.id2label[i] for i in range(config.num_labels)]
            values["labels_exclude_each_other"] = (
                config.num_labels > 1 and config.problem_type != "multi_label_classification"
            )
        elif self.task == "generate":
            if max_new_tokens >= limit:
                raise HotrowError(
                    f"--max-new-tokens must be below the model's limit of {limit} tokens"
                )
            ends = model.generation_config.eos_token_id
            values["max_new_tokens"] = max_new_tokens
            values["start_id"] = model.generation_config.bos_token_id
            values["end_ids"] = [] if ends is None else np.ravel(ends).tolist()
        return Description.model_validate(values)

    def predict(self, inputs: Arrays, description: Description) -> Arrays:
        """This is the reference, so it runs one text at a time wherever batching needs care."""
        columns = [list(array.flat) for array in description.signature.conform(inputs).values()]
        with wrapping_errors(self.name, "run it"), require("torch", "text").no_grad():
            if self.task == "embed":
                return {"embedding": self.model.encode(columns[0])}
            if self.task == "classify":
                return label_outputs(
                    description.labels, self._probabilities(columns[0], description)
                )
            if self.task == "answer":
                spans = [self._span(q, c, description) for q, c in zip(*columns, strict=True)]
                return span_outputs(columns[1], spans)
            return {"completion": strings([self._complete(t, description) for t in columns[0]])}

    def _probabilities(self, texts: list[str], description: Description) -> Any:
        classify = require("transformers", "text").pipeline(
            "text-classification", self.model, tokenizer=self.tokenizer, device="cpu", top_k=None
        )
        found = classify(texts, truncation=True, max_length=description.max_tokens)
        scores = [{each["label"]: each["score"] for each in row} for row in found]
        return np.array([[row[label] for label in description.labels] for row in scores])

    def _span(
        self, question: str, context: str, description: Description
    ) -> tuple[float, int, int]:
        windows = self.tokenizer(
            [question],
            [context],
            truncation="only_second",
            max_length=description.max_tokens,
            stride=window_overlap(description),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_token_type_ids=description.has_token_types,
            padding=True,
            return_tensors="pt",
        )
        in_context = np.equal([each.sequence_ids for each in windows.encodings], 1)[..., None]
        offsets = np.where(in_context, windows.pop("offset_mapping"), NOT_IN_CONTEXT)
        del windows["overflow_to_sample_mapping"]
        found = self.model(**windows)
        return best_span(found.start_logits.numpy(), found.end_logits.numpy(), offsets)

    def _complete(self, prompt: str, description: Description) -> str:
        ids = self.tokenizer(prompt).input_ids or [description.start_id]
        tensor = require("torch", "text").tensor([ids])
        (found,) = self.model.generate(
            tensor,
            attention_mask=tensor.new_ones(tensor.shape),
            max_new_tokens=description.max_new_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
        )
        return str(self.tokenizer.decode(found[len(ids) :], skip_special_tokens=True))
