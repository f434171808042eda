"""Users of the site, who write down all that they are told."""

import json
import secrets
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException

from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from gpuledger.client.errors import CallFailed
from harness.daemons import GPULEDGER, clean_environment

PATIENCE_SECONDS = 120
# It runs until its input ends, and tells its own times, which owe nothing to the ledger.
TASK = "echo $GPULEDGER_CLAIM $CUDA_VISIBLE_DEVICES $(date +%s.%N); cat; date +%s.%N; exit 7"


@dataclass
class Told:
    claims: list = field(default_factory=list)  # (idempotency key, the claim as it was shown)
    reads: list = field(default_factory=list)  # (a position acknowledged before, the checkpoint)
    tasks: list = field(default_factory=list)  # {claim, gpu, began, ended, status}
    surprises: list = field(default_factory=list)  # what no fault excuses
    newest: int = 0


def claim_over_rest(site, token, told, chance, stopping):
    client = Client(Endpoint(site.urls, token), 3)

    def insist(key, path, body):
        """With the same key until there is an answer, as the docs tell a program to."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                claim = client.call("POST", path, dict, body, {"Idempotency-Key": key})
            except CallFailed as error:
                if not error.is_passing:
                    if error.status != 409:  # no room, or it has yet to leave the queue
                        told.surprises.append(f"refused: {path}: {error}")
                    return None
                time.sleep(0.1)
            else:
                told.claims.append((key, claim))
                told.newest = max(told.newest, claim["position"])
                return claim
        raise TimeoutError(f"no service has answered for {PATIENCE_SECONDS} s")

    while not stopping.wait(0.03):
        size = chance.choice([{"gpus": 1}, {"gpus": 2}, {"share": 0.5}])
        key, body = secrets.token_hex(8), {**size, "wait": chance.random() < 0.3}
        if claim := insist(key, "/v1/claims", body):
            for action in ("assign", "release"):
                stopping.wait(chance.random() / 20)
                insist(key, f"/v1/claims/{claim['id']}/{action}", {})


def read_from(service, told, stopping):
    while not stopping.wait(0.1):
        with reading_from(service, told) as ask:
            ask()


@contextmanager
def reading_from(service, told):
    """From this one alone. It connects first and reads last, so a sleeper answers as it wakes."""
    known = []

    def ask():
        with suppress(OSError, HTTPException):
            newest, token = told.newest, {"Authorization": f"Bearer {service.token}"}
            connection.request("GET", "/v1/audit/checkpoint", headers=token)
            known.append(newest)

    with closing(HTTPConnection(service.url.removeprefix("http://"), timeout=20)) as connection:
        with suppress(OSError, HTTPException):
            connection.request("GET", "/healthz")
            connection.getresponse().read()
        yield ask
        with suppress(OSError, HTTPException):
            if known and (response := connection.getresponse()).status == 200:
                told.reads.append((known[0], json.load(response)))


def run_tasks(agent, told, lasting, stopping):
    """Each for `lasting()` seconds, or with None until the end."""
    command = [*GPULEDGER, "run", "--timeout", "10s", "--", "sh", "-c", TASK]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environment = clean_environment(GPULEDGER_SOCKET=agent.socket)
    while not stopping.wait(0.3):
        with subprocess.Popen(command, env=environment, text=True, **pipes) as run:
            if started := run.stdout.readline().split():
                stopping.wait(lasting())
                ended, _ = run.communicate("")
                claim, gpu, began = started
                times = {"began": float(began), "ended": float(ended or "inf")}
                told.tasks.append({"claim": claim, "gpu": gpu, "status": run.returncode, **times})
            elif run.wait() != 125:  # with which it says that nothing was started
                told.surprises.append(f"killed: a task ended with {run.returncode} as it began")
