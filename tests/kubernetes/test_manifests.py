"""deploy/kubernetes, installed as its how-to says, with the service and the agent in real pods."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest

from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from gpuledger.client.errors import Refused
from gpuledger.server.http.pod_tokens import AUDIENCE, REVIEWS
from harness.kubernetes import gpu_node, images
from harness.kubernetes.cluster import CHECKOUT
from harness.kubernetes.gpu_node import OWNER_KEY, Pod
from harness.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(900)]

VERDICTS = CHECKOUT / "tests/server/http/token_reviews.json"
ADDRESS = "10.96.0.42"
OURS = ("-n", "gpuledger")
AGENT = "system:serviceaccount:gpuledger:gpuledger-agent"


def overlay(cluster):
    """What this cluster lacks: DNS, a registry, a storage class and NVIDIA's runtime."""
    directory = cluster.directory / "overlay"
    shutil.copytree(CHECKOUT / "deploy/kubernetes", directory / "base")
    nvml = gpu_node.nvml(directory / "nvml")
    container = {
        "name": "agent",
        "env": [{"name": name, "value": "/nvml"} for name in nvml.environment],
        "volumeMounts": [{"name": "nvml", "mountPath": "/nvml"}],
    }
    pod = {
        "hostAliases": [{"ip": ADDRESS, "hostnames": ["gpuledger.gpuledger.svc"]}],
        "containers": [container],
        "volumes": [{"name": "nvml", "hostPath": {"path": str(nvml.directory)}}],
    }
    patches = [
        ("apps/v1", "DaemonSet", "gpuledger-agent", {"template": {"spec": pod}}),
        ("v1", "Service", "gpuledger", {"clusterIP": ADDRESS}),
    ]
    changes = [
        {
            "apiVersion": version,
            "kind": kind,
            "metadata": {"name": name, "namespace": "gpuledger"},
            "spec": spec,
        }
        for version, kind, name, spec in patches
    ]
    kustomization = {"resources": ["base"], "patches": [{"patch": json.dumps(c)} for c in changes]}
    (directory / "kustomization.yaml").write_text(json.dumps(kustomization))
    cluster.add_image("registry.example.com/gpuledger:0.2.0", images.ledger)
    (data := Path("/var/lib/ledger-volume")).mkdir()
    os.chown(data, 7420, 7420)
    volume = {
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(data)},
    }
    cluster.apply(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": "data"},
            "spec": volume,
        }
    )
    return directory, nvml


def is_routed():
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((ADDRESS, 7420)) == 0


class Installed:
    def __init__(self, cluster):
        self.cluster = cluster
        self.certificate, key = cluster.directory / "tls.crt", cluster.directory / "tls.key"
        names = f"DNS:gpuledger.gpuledger.svc,IP:127.0.0.1,IP:{ADDRESS}"
        cluster.make_certificate(self.certificate, key, names)
        cluster.kubectl(
            "create",
            *OURS,
            "secret",
            "tls",
            "gpuledger-tls",
            f"--cert={self.certificate}",
            f"--key={key}",
        )
        cluster.kubectl(
            "create", *OURS, "configmap", "gpuledger-ca", f"--from-file=ca.crt={self.certificate}"
        )
        cluster.kubectl("label", "node", cluster.node, "gpuledger/agent=true")
        directory, self.nvml = overlay(cluster)
        cluster.kubectl("apply", "-k", directory)
        self.wait_until_ready()
        secret = self.execute("gpuledger-0", "token", "create", "test", "--role", "admin", "--json")
        self.admin = self.client(json.loads(secret)["token"])
        until(lambda: self.admin.get("/v1/nodes", dict)["nodes"], "the node to join", 120)

    def wait_until_ready(self):
        for each in ("statefulset/gpuledger", "daemonset/gpuledger-agent"):
            self.cluster.kubectl("rollout", "status", *OURS, each, "--timeout=240s")
        until(is_routed, "kube-proxy to route to the ready pod", 120)

    def execute(self, pod, *words):
        return self.cluster.kubectl("exec", *OURS, pod, "--", "gpuledger", *words)

    def client(self, token):
        return Client(Endpoint(f"https://{ADDRESS}:7420", token, str(self.certificate)))

    def token(self, account, pod=None, audience="gpuledger"):
        bound = ["--bound-object-kind=Pod", f"--bound-object-name={pod}"] if pod else []
        return self.cluster.kubectl(
            "create", "token", *OURS, account, f"--audience={audience}", *bound
        ).strip()

    def verdict_on(self, token):
        review = json.dumps({"spec": {"token": token, "audiences": [AUDIENCE]}})
        answer = self.cluster.kubectl("create", "--raw", REVIEWS, "-f", "-", input=review)
        return json.loads(answer)["status"]

    def agent_pod(self):
        found = self.cluster.get("pods", *OURS, "-l", "app.kubernetes.io/name=gpuledger-agent")
        return found["items"][0]["metadata"]["name"]


@pytest.fixture(scope="module")
def installed(booted):
    yield Installed(booted)
    booted.kubectl("delete", *OURS, "daemonsets,statefulsets", "--all", "--cascade=foreground")


@pytest.mark.parametrize("patch", [None, "mig.yaml", "amd.yaml"])
def test_the_api_server_accepts_the_manifests_as_they_are(booted, tmp_path, patch):
    shutil.copytree(CHECKOUT / "deploy/kubernetes", tmp_path, dirs_exist_ok=True)
    kustomization = tmp_path / "kustomization.yaml"
    kustomization.write_text(
        kustomization.read_text().replace(f"# - path: {patch}", f"- path: {patch}")
    )
    strictly = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
    accepted = booted.kubectl("apply", *strictly, "-k", tmp_path, "-o", "yaml")
    assert "kind: DaemonSet" in accepted
    widened = "SYS_ADMIN" in accepted, "privileged: true" in accepted
    assert widened == (patch == "mig.yaml", patch == "amd.yaml")


def test_a_node_joins_by_itself_and_its_pods_outlast_those_of_the_ledger(kubernetes, installed):
    pod = Pod(
        kubernetes, "vision", "train", {"nvidia.com/gpu": 1}, about={"labels": {OWNER_KEY: "alice"}}
    )
    (card,) = pod.cards()
    (claim,) = until(lambda: installed.admin.get("/v1/assignments", dict)["claims"], "the claim")
    installed.nvml.set(0 if card != "GPU-0" else 1, processes=f"{pod.pids()[0]} 100 5")
    (stray,) = until(
        lambda: [
            g
            for g in installed.admin.get("/v1/gpus", dict)["gpus"]
            if g["code"] == "gpu_used_without_claim"
        ]
    )
    assert f"pod vision/train@{pod.uid[:8]}" in stray["reason"]
    installed.nvml.set(stray["index"], processes="")
    assert installed.execute("gpuledger-0", "who", card).startswith(f"alice held {card}")
    assert "the agent follows the jobs of kubernetes" in installed.execute(
        installed.agent_pod(), "doctor"
    )

    kubernetes.kubectl("delete", *OURS, "pods", "--all")
    pod.exit(4)
    until(lambda: len(kubernetes.get("pods", *OURS)["items"]) == 2, "new pods")
    installed.wait_until_ready()

    def released():
        shown = json.loads(
            installed.execute("gpuledger-0", "history", "--task", claim["task"], "--json")
        )
        return [each for each in shown["holdings"] if each["released_at"]]

    (holding,) = until(released, "the release", 120)
    assert (holding["claim"], holding["exit_status"]) == (claim["id"], 4)
    assert holding["reserved_by"] == "kubernetes@n1"


def test_a_pods_token_speaks_for_its_own_node_alone(installed):
    agent = installed.client(installed.token("gpuledger-agent", installed.agent_pod()))
    caller = {"name": "kubernetes@n1", "role": "agent", "node": "n1", "trusted": False}
    assert agent.get("/v1/caller", dict) == caller
    with pytest.raises(Refused, match="only an admin or the agent of n2"):
        agent.call("PUT", "/v1/nodes/n2/jobs", dict, {"jobs": []})


def test_no_other_token_of_the_cluster_is_an_agent(installed):
    agent = installed.agent_pod()
    tokens = {
        "names no node": installed.token("gpuledger-agent"),
        "audience": installed.token("gpuledger-agent", agent, audience="other"),
        "not of the service account": installed.token("gpuledger", "gpuledger-0"),
    }
    for why, token in tokens.items():
        with pytest.raises(Refused, match=why) as refusal:
            installed.client(token).get("/v1/caller", dict)
        assert refusal.value.code == "pod_token_refused"
    if os.environ.get("RECORD"):
        tokens["good"] = installed.token("gpuledger-agent", agent)
        verdicts = {why: installed.verdict_on(token) for why, token in tokens.items()}
        VERDICTS.write_text(json.dumps(verdicts, indent=2) + "\n")


def test_the_accounts_have_only_the_rights_that_they_use(booted):
    def rights(user):
        listed = booted.kubectl("auth", "can-i", "--list", "--no-headers", f"--as={user}")
        return {" ".join(line.split()) for line in listed.splitlines()}

    anyones = rights("system:serviceaccount:vision:default")
    assert rights(AGENT) - anyones == {
        "pods [] [] [list watch]",
        "resourceslices.resource.k8s.io [] [] [list]",
    }
    assert rights("system:serviceaccount:gpuledger:gpuledger") - anyones == {
        "tokenreviews.authentication.k8s.io [] [] [create]"
    }
