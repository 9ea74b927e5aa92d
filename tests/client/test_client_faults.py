"""The client under faults, and with TLS and passwords."""

import asyncio
import itertools
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import hotrow
from hotrow.bundle.bundle import Bundle
from hotrow.client import UnavailableError
from hotrow.serving.triton.repository.planning import deploy_bundle
from support.gateway import gateway
from support.graphs import save_model, to_bundle
from support.serving import SMALL_TABLE, lookup_bundle, picky_bundle, serve_command

KEYS = np.array([[1, 4]])


def check(client):
    np.testing.assert_array_equal(client.predict({"k": KEYS})["y"], SMALL_TABLE[KEYS])


def test_transient_faults_are_retried(server):
    with gateway(server, [503, "drop", 429]) as (url, left), hotrow.Client(url, "m") as client:
        check(client)
    assert not left


@pytest.mark.parametrize("faults", [1, 3])
def test_faults_while_connecting_are_retried(server, faults):
    with gateway(server, [503] * faults, faulty="") as (url, _), hotrow.Client(url, "m") as client:
        check(client)


def test_retries_are_bounded_and_refusals_get_none(server):
    with (
        gateway(server, [503, 503, 503, 400, 502]) as (url, left),
        hotrow.Client(url, "m", retries=2) as client,
    ):
        with pytest.raises(UnavailableError, match="HTTP 503"):
            check(client)
        with pytest.raises(hotrow.HotrowError, match="HTTP 400"):
            check(client)
    assert left == [502]


def test_a_silent_server_times_out_every_caller_and_the_client_recovers(server):
    with (
        gateway(server, ["hang"] * 99) as (url, faults),
        hotrow.Client(url, "m", timeout=1) as client,
        ThreadPoolExecutor(6) as pool,
    ):
        for call in [pool.submit(check, client) for _ in range(6)]:
            with pytest.raises(UnavailableError, match="within the timeout"):
                call.result()
        faults.clear()
        check(client)


def load_scaled(server, folder, name, scale):
    """Serve a model that gives SMALL_TABLE[k] * scale, at most 16 rows at a time."""
    bundle = Bundle.open(lookup_bundle(folder / str(scale), SMALL_TABLE, scale))
    overrides = server.overrides.with_settings(name=name, max_batch=16)
    server.models.load(deploy_bundle(bundle, overrides, server.capabilities))


@pytest.mark.parametrize("is_async", [False, True], ids=["thread", "task"])
def test_one_model_scores_a_split_call_that_a_new_version_interrupts(server, tmp_path, is_async):
    inputs = {"k": np.arange(80).reshape(40, 2) % 5}
    load_scaled(server, tmp_path, "swapped", 1)
    faults = [None, lambda: load_scaled(server, tmp_path, "swapped", 2)]
    try:
        with (
            gateway(server, faults) as (url, _),
            hotrow.Client(url, "swapped", retries=0, concurrency=1) as client,
        ):
            found = (
                asyncio.run(client.predict_async(inputs)) if is_async else client.predict(inputs)
            )
    finally:
        server.models.unload("swapped")
    np.testing.assert_array_equal(found["y"], 2 * SMALL_TABLE[inputs["k"]])


def test_a_call_is_not_split_for_a_new_version_whose_rows_affect_each_other(server, tmp_path):
    keys = np.arange(80).reshape(40, 2) % 5
    text = """(int64[N, 2] k) => (float[N, 2, 4] y) <int64 axis = {0}> {
        rows = Gather(t, k) y = CumSum(rows, axis) }"""
    listwise = Bundle.open(to_bundle(save_model(tmp_path, text, t=SMALL_TABLE), min_rows=1)[0])
    overrides = server.overrides.with_settings(name="swapped")
    load_scaled(server, tmp_path, "swapped", 1)
    try:
        with hotrow.Client(server.address.url, "swapped", retries=0) as client:
            server.models.load(deploy_bundle(listwise, overrides, server.capabilities))
            found = client.predict({"k": keys})["y"]
    finally:
        server.models.unload("swapped")
    np.testing.assert_allclose(found, SMALL_TABLE[keys].cumsum(axis=0), atol=1e-4)


def test_one_model_scores_a_split_call_during_a_rollout_behind_a_load_balancer(server, tmp_path):
    keys = np.arange(640).reshape(320, 2) % 5
    load_scaled(server, tmp_path, "old", 1)
    load_scaled(server, tmp_path, "new", 2)
    # The barrier makes the client use two connections, which lead to different models.
    both_connected, models = threading.Barrier(2).wait, itertools.cycle(["old", "new"])
    try:
        with (
            gateway(server, [both_connected] * 20, models=models) as (url, _),
            hotrow.Client(url, "m", retries=0, concurrency=2) as client,
        ):
            found = client.predict({"k": keys})["y"]
    finally:
        server.models.unload("old")
        server.models.unload("new")
    assert any(np.array_equal(found, scale * SMALL_TABLE[keys]) for scale in (1, 2))


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / name)
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def trusting(pem):
    return {
        "ca_certificate": pem / "ca",
        "client_certificate": pem / "client",
        "client_key": pem / "client.key",
    }


def test_https_with_a_client_certificate_a_token_and_a_path(server, pem):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem / "ca")
    tls.load_cert_chain(pem / "server", pem / "server.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    with gateway(server, password="Bearer 1", tls=tls) as (address, _):
        url, token = f"https://{address}/api", {"Authorization": "Bearer 1"}
        with hotrow.Client(url, "m", headers=token, **trusting(pem)) as client:
            check(client)
        with pytest.raises(hotrow.HotrowError, match="HTTP 401"):
            hotrow.Client(url, "m", **trusting(pem))
        with pytest.raises(hotrow.HotrowError, match="cannot trust its certificate"):
            hotrow.Client(url, "m", headers=token)


def test_tritons_own_grpc_tls_and_token(pem, tmp_path):
    flags = [
        "--grpc-use-ssl-mutual=1",
        f"--grpc-root-cert={pem / 'ca'}",
        f"--grpc-server-cert={pem / 'server'}",
        f"--grpc-server-key={pem / 'server.key'}",
        "--grpc-restricted-protocol=inference:key=1",
    ]
    passed_on = [f"--triton-flag={flag}" for flag in flags]
    with serve_command(tmp_path, picky_bundle(tmp_path), *passed_on) as (_, address):
        url = address.grpc_url.replace("grpc", "grpcs")
        check(hotrow.Client(url, headers={"Triton-Grpc-Protocol-Key": "1"}, **trusting(pem)))
        with pytest.raises(hotrow.HotrowError, match="restricted"):
            check(hotrow.Client(url, retries=0, **trusting(pem)))
        with pytest.raises(UnavailableError):
            hotrow.Client(url)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headers": {"Authorization": "a\r\nb: c"}}, "one line of ASCII"),
        ({"ca_certificate": __file__}, "need a URL with https:// or grpcs://"),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"concurrency": 0}, "concurrency must be 1"),
    ],
)
def test_bad_options_are_named(server, options, message):
    with pytest.raises(hotrow.HotrowError, match=message):
        hotrow.Client(server.address.url, "m", **options)


def test_a_login_in_the_url_is_refused_without_being_repeated():
    with pytest.raises(hotrow.HotrowError, match="must not have a login") as refusal:
        hotrow.Client("https://user:hunter2@127.0.0.1:1")
    assert "hunter2" not in str(refusal.value)
