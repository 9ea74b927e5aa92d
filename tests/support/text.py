"""Text bundles, and tiny models of random weights that need no download."""

import warnings

import pytest

from hotrow.bundle.bundle import Bundle, writing_bundle
from hotrow.graph_surgery.analysis.batching import with_batching_verdict

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def export(model, folder, task=None, max_new_tokens=4, **options):
    from hotrow.text.export import export_text
    from hotrow.text.source import SourceText

    with warnings.catch_warnings(action="ignore"), writing_bundle(folder) as draft:
        source = SourceText.load(str(model), task)
        export_text(source, draft, name=folder.name, max_new_tokens=max_new_tokens, **options)
    return folder


def assert_batched(folder):
    manifest = with_batching_verdict(Bundle.open(folder)).manifest
    assert manifest.is_batched, manifest.why_unbatched


def tiny_model(folder, architecture, seed=0):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{c}" for c in LETTERS)]
    vocabulary = {token: number for number, token in enumerate([*tokens, *"0123456789.,?!-"])}
    kind = getattr(transformers, architecture)
    config = kind.config_class(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=96,
        initializer_range=0.2,
        bos_token_id=2,
        eos_token_id=3,
    )
    torch.manual_seed(seed)
    kind(config).save_pretrained(folder)
    transformers.BertTokenizer(vocabulary, model_max_length=96).save_pretrained(folder)
    return folder
