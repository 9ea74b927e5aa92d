"""A program that imports the large libraries once, and then forks for each hotrow command.

It reads a request from each line of its input, and answers with the command's exit status. Nothing
of hotrow is imported in advance, so each command still loads and starts as it does for a user.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import sys
import threading

# ONNX Runtime is left out: it starts a thread, for which a forked child would wait as it exits.
LIBRARIES = """numpy pydantic.main pydantic.types typer rich.progress asyncio onnx_graphsurgeon
    pyarrow.compute pyarrow.parquet pandas numba torch"""


def warm_up():
    for name in LIBRARIES.split():
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    sys.modules["numba"].njit(lambda: 0)()  # Its first use loads most of it.
    gc.freeze()


def fork_for_requests():
    """Only a child returns, with its request."""
    while line := sys.stdin.readline():
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def end_quickly(code):
    """Exits as Python does, but without freeing each module, which would copy the shared pages."""
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def run(arguments, folder, environment, outputs):
    for number, path in enumerate([os.devnull, *outputs]):
        opened = os.open(path, os.O_RDWR | os.O_APPEND)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    try:
        runpy.run_module("hotrow", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        end_quickly(ending.code or 0)


if __name__ == "__main__":
    warm_up()
    run(**fork_for_requests())
