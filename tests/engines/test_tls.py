"""A real llama-server behind TLS, with a certificate of its own making."""

import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import requests

import benchlock
from benchlock.engines.service import free_port
from support import ONCE, run, wait_until, write_manifest

NEW_CERTIFICATE = (
    "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=a "
    "-addext subjectAltName=IP:127.0.0.1"
)


@pytest.fixture
def url(real_llama, model):
    subprocess.run(NEW_CERTIFICATE.split(), check=True, capture_output=True)
    port = str(free_port())
    address = f"https://127.0.0.1:{port}"
    command = [f"{real_llama['path']}/llama-server", "-m", model, "--port", port, "-t", "1"]
    command += ["-a", "mine", "--ssl-key-file", "key.pem", "--ssl-cert-file", "cert.pem"]

    def is_ready():
        with suppress(requests.ConnectionError), requests.Session() as session:
            session.trust_env = False
            return session.get(f"{address}/health", verify="cert.pem", timeout=5).ok
        return False

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_ready)
            yield address
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["native", pytest.param("docker", marks=pytest.mark.image)])
def test_the_server_is_measured_once_its_certificate_is_trusted(url, runtime):
    benchmark = ONCE | {"prompt_tokens": 40, "output_tokens": 16, "launches": 1, "repeats": 2}
    engine = {"kind": "openai", "url": f"{url}/v1"}
    name = write_manifest(benchmark, engine=engine, model={"served_as": "mine"})
    words = ("run", name, "--hardware", "cpu", "--runtime", runtime, "--out")
    run(*words, "untrusted", code=1)
    [refused] = benchlock.load("untrusted").cells
    assert "TLS failed (certificate verify failed" in refused.reason
    assert "$SSL_CERT_FILE" in refused.reason
    run(*words, "trusted", env={"SSL_CERT_FILE": str(Path("cert.pem").absolute())})
    [cell] = benchlock.load("trusted").cells
    assert cell.status == "ok"
    assert [sample.output_tokens for sample in cell.samples] == [16, 16]
