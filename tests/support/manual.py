"""Reads the examples out of the manual's pages, runs them, and checks what they print."""

import asyncio
import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from dataclasses import dataclass
from pathlib import Path

from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.server.process import Address
from support.cli import COMMAND
from support.serving import port_flags

ROOT = Path(__file__).parents[2]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]

# An example that holds one of these is only parsed. The tests named run the same steps.
NOT_RUN = {
    "make ": "it is what runs the tests",
    "pip install": "tests/test_install.py",
    "compute-sanitizer": "needs a GPU",
    "docker compose": "needs Docker; tests/serving/deploy/test_deploy.py",
    "endpoint.py": "needs AWS; tests/serving/deploy/test_deploy_sagemaker.py",
    "import ctypes, tensorrt": "needs TensorRT; tests/plugin/tensorrt/test_hps_recipe.py",
    "--self-test": "tests/serving/doctor/test_self_test.py",
    "hotrow store": "tests/plugin/stores",
    "hotrow tune": "tests/serving/tuning/test_tuning.py",
    "hotrow train": "the README's example, and tests/training",
    "--weights": "tests/pipelines/test_release.py",
    "hotrow.update(": "tests/pipelines/test_release.py",
    "--tables-from": "tests/serving/triton/test_releases.py",
    "hotrow migrate": "tests/commands/test_migrate.py",
    "model.pt2": "tests/graph_surgery/importers/pytorch/test_archive.py",
    "checkpoints/step": "tests/graph_surgery/importers/pytorch/test_modules.py",
    "from torchrec": "tests/graph_surgery/importers/pytorch/test_torchrec.py",
    "minilm": "tests/text/test_served.py",
}

# One server, on a free port, stands for all. Of any further one, only the repository is written.
_PRELUDE = """
hotrow() {
  case $1 in
    models) command hotrow "$@" --url "$URL" ;;
    serve) command hotrow "$@" --write-only | grep tritonserver >/dev/null ;;
    *) command hotrow "$@" ;;
  esac
}
curl() { command curl --fail-with-body --silent --noproxy '*' "$@"; }
"""
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.S | re.M)


@dataclass
class Example:
    language: str
    code: str
    output: str = ""

    @property
    def is_run(self):
        return not any(words in self.code for words in NOT_RUN)


def blocks(page, language):
    return [text for found, text in _FENCE.findall(page.read_text()) if found == language]


def prose(page):
    return _FENCE.sub("", page.read_text())


def examples(page):
    found = []
    for language, text in _FENCE.findall(page.read_text()):
        if language in ("sh", "python"):
            found.append(Example(language, text))
        elif language == "output":
            found[-1].output += text
    return found


def commands(script):
    """The arguments of each hotrow command."""
    lines = re.findall(r"^\s*hotrow (.*)", script.replace("\\\n", "").replace("$sides", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def check_output(shown, printed):
    """Each line shown must be printed, in order. An example that shows none must print none."""
    assert shown or not printed, f"add an output block; the example printed:\n{printed}"
    remaining = iter(printed.splitlines())
    for line in shown.splitlines():
        pattern = re.compile(".*".join(map(re.escape, line.split("..."))))
        assert any(map(pattern.fullmatch, remaining)), f"{line!r} is not in:\n{printed}"


class Reader(contextlib.ExitStack):
    """Follows examples in the working folder, with one Python session and at most one server."""

    def __init__(self):
        super().__init__()
        self.address, self.variables = Address.unused(), {"__name__": "example"}
        self._is_serving = False

    def follow(self, example):
        check_output(example.output, self.run(example))

    def run(self, example):
        """Returns the example's standard output."""
        code = re.sub(r"\w+:8000", self.address.url, example.code)
        if example.language == "python":
            return self._python(code)
        if self._is_serving or "hotrow serve" not in code:
            return self._shell(code)
        before, serve, after = re.split(r"(hotrow serve .*)", code)
        return self._shell(before) + self._serve(*commands(serve)) + self._shell(after)

    def _python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            compiled = compile(code, "<example>", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if coroutine := eval(compiled, self.variables):
                asyncio.run(coroutine)
        return printed.getvalue()

    def _shell(self, script):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", _PRELUDE + script],
            env=os.environ | {"PATH": path, "URL": self.address.url},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, script + done.stdout + done.stderr
        return done.stdout

    def _serve(self, arguments):
        ensure_triton()
        command = [*COMMAND, *arguments, "--drain-seconds=0", *port_flags(self.address)]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(server.terminate)
        self._is_serving = True
        return server.stdout.readline()
