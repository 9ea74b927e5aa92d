"""The commands and examples of the README and the docs, taken from those pages and run."""

import asyncio
import gzip
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.cli import app
from hotrow.features.synthetic import write_synthetic_log
from hotrow.hps_config.config import HpsConfig
from support.graphs import save_model, weights
from support.serving import serve_command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

# Blocks that hold one of these are only parsed. The tests named run the same steps.
NOT_RUN = {
    "make ": "it is what runs the tests",
    "pip install": "tests/test_install.py",
    "compute-sanitizer": "needs a GPU",
    "docker compose": "needs Docker; tests/serving/deploy/test_deploy.py",
    "endpoint.py": "needs AWS; tests/serving/deploy/test_deploy_sagemaker.py",
    "import ctypes, tensorrt": "needs TensorRT; tests/plugin/tensorrt/test_tensorrt_registry.py",
    "hotrow store": "tests/plugin/stores",
    "hotrow tune": "tests/serving/tuning/test_tuning.py",
    "hotrow train": "tests/training/test_recipes.py and test_training.py",
    "hotrow migrate": "tests/commands/test_migrate.py",
    "minilm": "tests/text/test_served.py",
}

# One server, on a free port, stands for all. Further ones are only written.
PRELUDE = """
hotrow() {
  case $1 in
    models) command hotrow "$@" --url "$URL" ;;
    serve) command hotrow "$@" --write-only ;;
    *) command hotrow "$@" ;;
  esac
}
curl() { command curl --fail-with-body --silent --noproxy '*' "$@"; }
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(block):
    """The arguments of each hotrow command."""
    lines = re.findall(r"^\s*hotrow (.*)", block.replace("\\\n", "").replace("$sides", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for arguments in (each for block in blocks(page, "sh") for each in commands(block)):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        assert command.make_context("hotrow", arguments).params
    for block in blocks(page, "python"):
        assert compile(block, page, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def shell(script, folder, url=""):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", PRELUDE + re.sub(r"\w+:8000", url, script)],
        cwd=folder,
        env=os.environ | {"PATH": path, "URL": url},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, script + done.stdout + done.stderr


def write_inputs(folder):
    """The files that the examples name, and their variables."""
    import tensorflow as tf
    import torch

    bundle = Bundle.open(folder / "build" / "dlrm")
    for copy in ("build/dlrm_tuesday", "bundles/dlrm"):
        shutil.copytree(bundle.folder, folder / copy)
    (folder / "clicks.tsv.gz").write_bytes(gzip.compress((folder / "clicks.tsv").read_bytes()))
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    frame = pd.read_csv(folder / "clicks.tsv", sep="\t", names=names, dtype=str, nrows=26)
    (folder / "days").mkdir()
    frame.assign(user_id=7).to_parquet(folder / "days" / "1.parquet")
    (folder / "hps.json").write_text(blocks(ROOT / "docs" / "configuration.md", "json")[0])
    vectors = weights(26, 128)
    hotrow.write_table(folder / "tables" / "items", np.arange(26), vectors)
    torch.save({"items.weight": torch.tensor(vectors)}, folder / "checkpoint.pt")
    text = "(int64[N, 2] k) => (float[N, 2, 128] y) { y = Gather(items, k) }"
    save_model(folder, text, items=weights(2, 128)).rename(folder / "stub.onnx")
    save_model(folder, text, items=weights(1000, 128)).rename(folder / "model.onnx")
    width = next(table.width for table in bundle.manifest.tables if table.name == "embedding")
    hotrow.write_delta(folder / "deltas" / "0900", [1], weights(1, width))
    ids = tf.ragged.constant([[1, 2], [3]], tf.int64).to_sparse()
    return {
        "hotrow": hotrow,
        "keys": np.arange(26).reshape(1, 26),
        "dense": np.zeros((1, 13), np.float32),
        "frame": frame,
        "vectors": vectors,
        "ids": tf.constant([[1, 2]], tf.int64),
        "sp_ids": ids,
        "sp_weights": ids.with_values(tf.ones(3)),
    }


def test_the_readmes_steps_and_then_every_page(tmp_path, monkeypatch):
    for module in ("tensorflow", "torch", "tensorrt_rtx_bindings"):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    write_synthetic_log(tmp_path / "clicks.tsv", 1000)
    steps = next(block for block in blocks(PAGES[0], "sh") if "hotrow serve" in block)
    before, serve, after = re.split(r"(hotrow serve .*)", steps)
    shell(before, tmp_path)
    with serve_command(tmp_path, *commands(serve)[0][1:]) as (_, address):
        shell(after, tmp_path, address.url)
        assert len(pd.read_csv("scores.csv")) == 1000
        variables, ran = write_inputs(tmp_path), 0
        # serving.md ends by unloading the model.
        for page in sorted(PAGES[1:], key=lambda page: page.name == "serving.md"):
            own = variables | ({"keys": np.arange(26)} if page.name == "python.md" else {})
            for language, block in re.findall(
                r"^```(sh|python)\n(.*?)^```", page.read_text(), re.S | re.M
            ):
                if any(words in block for words in NOT_RUN):
                    continue
                ran += 1
                if language == "sh":
                    shell(block, tmp_path, address.url)
                    continue
                source = block.replace("localhost:8000", address.url)
                if waiting := eval(compile(source, page, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT), own):
                    asyncio.run(waiting)
    assert ran >= 15


def test_the_sections_of_hps_json_are_valid():
    (whole,) = blocks(ROOT / "docs" / "configuration.md", "json")
    for page in ("tiers.md", "updates.md"):
        for block in blocks(ROOT / "docs" / page, "json"):
            text = json.dumps(json.loads(whole) | json.loads(f"{{{block}}}"))
            config = HpsConfig.parse(text, page)
            assert config.stores_of(config.models[0]) and not config.key_warnings()
