"""What can be checked of the manifests and the unit without a cluster or a running systemd."""

import re
import shutil
import subprocess

import pytest
import yaml
from routing import CONFIG

from support import ROOT, binary

DEPLOY = ROOT / "deploy"


def manifest(kind: str, name: str) -> dict:
    files = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    documents = [document for file in files for document in yaml.safe_load_all((DEPLOY / file).read_text())]
    (found,) = (each for each in documents if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return found["spec"]


def test_the_router_has_an_address_and_a_service_for_each_pod():
    (container,) = manifest("Deployment", "ws-host-router")["template"]["spec"]["containers"]
    addresses = {each["name"]: each["value"] for each in container["env"] if each["name"] != "WS_LISTEN"}
    assert re.findall(r"\$\{(WS_REPLICA_\d+)-", CONFIG.read_text()) == [*addresses]
    pods = [f"ws-host-{index}" for index in range(manifest("StatefulSet", "ws-host")["replicas"])]
    assert list(addresses.values()) == [f"{pod}:8000" for pod in pods]
    for pod in pods:
        assert manifest("Service", pod)["selector"] == {"statefulset.kubernetes.io/pod-name": pod}


def test_a_server_takes_the_pods_settings_and_has_time_to_drain(serve, tiny_llama):
    config = DEPLOY / "kubernetes" / "server.yaml"
    assert serve(tiny_llama, config=config).get("/health")["status"] == "ok"
    grace = manifest("StatefulSet", "ws-host")["template"]["spec"]["terminationGracePeriodSeconds"]
    assert grace > yaml.safe_load(config.read_text())["server"]["drain_timeout_s"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "ws-host.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/usr/local/bin/ws-host", str(binary())))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A misspelt key is only a warning.
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr
