import pytest

from support.manual import DOCS, Reader, examples


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    install, *steps = examples(DOCS / "tutorial.md")
    assert "pip install" in install.code
    with Reader() as reader:
        for step in steps:
            reader.follow(step)
        reader.variables["client"].close()
