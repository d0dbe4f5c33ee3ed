"""Gradients that are no longer where they were sent from, or that take long to send again."""

import ssl

import numpy as np
import pytest
import trustme

import aiops
from bench.fleet import KILL, Fleet
from tests.device.conftest import cp, real_cupy, simulated_cupy  # noqa: F401

pytestmark = pytest.mark.slow


def step_through_a_loss(client, fleet, weights, gradient):
    client.register("w", weights, aiops.SGD(lr=1))
    client.send_grad("w", gradient)
    while client.stats()["queued_bytes"]:
        pass
    before = client.stats()["bytes_sent"]
    fleet.strike(0, KILL)
    client.step()
    assert client.stats()["bytes_sent"] - before < 8 << 20  # The rest was refilled.


def test_from_a_gpu_whose_staging_buffers_have_been_reused(fleet, job, cp):  # noqa: F811
    values = np.arange(24 << 20, dtype="f4") % 100_003
    weights = cp.asarray(np.zeros_like(values))
    with aiops.connect_blocking(fleet.addresses, job=job, replicas=2, timeout=60) as client:
        step_through_a_loss(client, fleet, weights, cp.asarray(values))
        client.flush()
        assert np.array_equal(weights.get(), -values)


def test_a_large_one_with_a_token_and_tls(tmp_path, job, monkeypatch):
    monkeypatch.setenv("AIOPS_TOKEN", "a token that is long enough to be taken")
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(own := tmp_path / "server.pem")
    values = np.arange(96 << 20, dtype="f4") % 100_003
    with (
        (tmp_path / "log").open("ab") as log,
        Fleet(3, log, ["--tls-cert", str(own), "--tls-ca", str(trusted)]) as fleet,
        aiops.connect_blocking(fleet.addresses, job=job, replicas=2, tls=context) as client,
    ):
        step_through_a_loss(client, fleet, weights := np.zeros_like(values), values)
        assert np.array_equal(weights, -values)
