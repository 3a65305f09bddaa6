"""The manifests, against a real API server. With no node, no pod is started."""

import os
import secrets
import time
from contextlib import ExitStack, suppress

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from ruamel.yaml import YAML

from support.command import PATIENCE_SECONDS, started
from support.compose import ROOT, free_ports, installed, run

pytestmark = pytest.mark.deployment


@pytest.fixture
def kubectl(tmp_path):
    port, etcd_port, peer_port = free_ports(3)
    etcd, token = f"http://127.0.0.1:{etcd_port}", secrets.token_hex()
    (tmp_path / "tokens").write_text(f"{token},tester,1,system:masters\n")
    (tmp_path / "key").write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    servers = {
        "etcd": f"--listen-client-urls {etcd} --advertise-client-urls {etcd} "
        f"--listen-peer-urls http://127.0.0.1:{peer_port}",
        "kube-apiserver": f"--etcd-servers {etcd} --secure-port {port} --bind-address 127.0.0.1 "
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir . "
        "--token-auth-file tokens --service-cluster-ip-range 10.0.0.0/24 "
        "--service-account-issuer tests --service-account-key-file key "
        "--service-account-signing-key-file key",
    }
    url = f"https://127.0.0.1:{port}"
    with ExitStack() as held:
        for name, words in servers.items():
            server = held.enter_context(
                started(tmp_path, *words.split(), executable=installed(name))
            )
            held.callback(server.process.kill)
        wait_until_ready(server, url, token)
        where = ["--server", url, "--token", token, "--cache-dir", tmp_path / "cache"]
        where += ["--certificate-authority", tmp_path / "apiserver.crt"]
        yield lambda *words: run(installed("kubectl"), *where, *words, KUBECONFIG=os.devnull)


def wait_until_ready(server, url, token):
    deadline, headers = time.monotonic() + PATIENCE_SECONDS, {"Authorization": f"Bearer {token}"}
    with httpx.Client(headers=headers, verify=False, trust_env=False) as http:
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(f"{url}/readyz").is_success:
                    return
            time.sleep(0.1)
    pytest.fail(server.err[-3000:])


def test_an_api_server_takes_the_manifests_under_the_restricted_policy(kubectl, tmp_path):
    kubectl("create", "namespace", "handrail")
    kubectl("label", "namespace", "handrail", "pod-security.kubernetes.io/warn=restricted")
    apply = ["apply", "--namespace", "handrail", "--validate=strict", "--warnings-as-errors"]
    kubectl(*apply, "--kustomize", ROOT / "deploy/kubernetes")

    rendered = kubectl("kustomize", ROOT / "deploy/kubernetes")
    for right, wrong, complaint in [
        ("readinessProbe", "readyProbe", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
    ]:
        (file := tmp_path / "wrong.yaml").write_text(rendered.replace(right, wrong))
        with pytest.raises(AssertionError, match=complaint):
            kubectl(*apply, "--filename", file)

    # They start what docker-compose.yml starts, and that is run.
    yaml = YAML(typ="safe")
    services = yaml.load(ROOT / "docker-compose.yml")["services"]
    pods = {
        each["metadata"]["name"]: each["spec"]["template"]["spec"]
        for each in yaml.load_all(rendered)
        if each["kind"] == "Deployment"
    }
    for name, service in (("handrail-worker", "worker"), ("handrail-gateway", "gateway-1")):
        assert pods[name]["containers"][0]["command"] == services[service]["command"]
        assert pods[name]["initContainers"][0]["command"] == services["migrate"]["command"]
