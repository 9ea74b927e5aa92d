"""Serves the model of support/releases.py as a `tensorrt_plan`, with a stand-in backend."""

import contextlib
import dataclasses
from pathlib import Path
from types import SimpleNamespace

import pytest

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.serving.triton.installation import ensure_triton
from hotrow.serving.triton.repository import layout, model_config
from hotrow.serving.triton.repository.planning import ServeOverrides, deploy_bundle
from hotrow.serving.triton.server import serve
from hotrow.serving.triton.server.process import Address
from support.releases import KEYS, checked_traffic, request
from support.serving import compile_preload, traffic


def build_backends(folder):
    """Returns a folder for --backend-directory."""
    (own := folder / "backends" / "plan").mkdir(parents=True)
    Path(compile_preload("plan_backend", own)).rename(own / "libtriton_plan.so")
    return own.parent


@contextlib.contextmanager
def serving_plan(releaser, backends, verbose=False):
    def deploy(*arguments):
        return dataclasses.replace(
            deploy_bundle(*arguments), executor="tensorrt_plan", is_native=False
        )

    def build_engine(bundle):
        plan = releaser.bundle.parent / "model.plan"
        plan.write_text(f"{bundle.manifest.id} {releaser.stamps[releaser.latest]['w']}")
        return plan

    def write_config(*arguments):
        """Triton allows that platform only on a GPU."""
        text = model_config.model_config(*arguments)
        return text.replace('platform: "tensorrt_plan"', 'backend: "plan"')

    ensure_triton()
    overrides = ServeOverrides("onnxruntime").with_settings(instances=2, queue_delay_us=500)
    flags = [f"--backend-directory={backends}"]
    options = serve.ServeOptions(Address.unused(), overrides, verbose=verbose, triton_flags=flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serve, "deploy_bundle", deploy)
        patch.setattr(layout, "plan_path", build_engine)
        patch.setattr(layout, "model_config", write_config)
        patch.setattr(model_config, "read_engine_record", lambda _: SimpleNamespace(values={}))
        with (
            serve.serving([Bundle.open(releaser.bundle)], options) as server,
            hotrow.Client(server.address.grpc_url, "m", retries=0, join_calls=False) as client,
        ):
            yield server, client


def check_rows_under_traffic(releaser, client, rounds):
    """Some requests of each batch fail early, and the rest must still see one version."""

    def send_bad_request():
        with pytest.raises(hotrow.HotrowError, match="a negative key"):
            client.predict(request(-1 - KEYS[:2]))

    with (
        checked_traffic(releaser, *[client.predict] * 4) as await_latest,
        traffic(send_bad_request, 1) as refused,
    ):
        for _ in range(rounds):
            for parts in "ab", "a", "ab", "b":
                releaser.release(parts)
                assert releaser.check(client.predict(request())) == releaser.latest
            releaser.roll_back(releaser.latest - 3)
            for parts in "ab", "a", "ab", "ab", "b":
                releaser.release(parts, waits=False)
            releaser.update_alone("a")
        await_latest()
    assert refused
