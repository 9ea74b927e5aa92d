"""Every size that a text model is asked for runs as compiled code, and none falls to the CPU."""

import numpy as np
import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.runtimes.choice import open_runtime
from hotrow.serving.runtimes.torch import CompiledRuntime
from support.text import export, tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_one_text_one_new_token_and_the_longest_text(
    tmp_path, architecture, device, compiling, caplog
):
    folder = export(tiny_model(tmp_path / "source", architecture), tmp_path / "bundle")
    assert isinstance(open_runtime(Bundle.open(folder), "torch", device, None), CompiledRuntime)
    runtime = hotrow.load(folder, "torch", device=device)
    reference = hotrow.load(folder, "onnxruntime")
    for texts in ([""], ["a"], ["a " * 90], ["a cab", "", "zebras graze at dusk"]):
        expected = reference.predict({"text": texts})
        for name, found in runtime.predict({"text": texts}).items():
            if found.dtype.kind == "f":
                np.testing.assert_allclose(found, expected[name], atol=1e-4)
            else:
                assert found.tolist() == expected[name].tolist()
    assert "ONNX Runtime" not in caplog.text
