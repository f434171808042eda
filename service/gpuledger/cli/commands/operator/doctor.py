"""`gpuledger doctor`: checks a node, and proves with real tasks that it isolates and ends them."""

import asyncio
import errno
import os
import platform
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Literal

import click
import msgspec

from gpuledger.agent.cgroups import choice, files
from gpuledger.agent.errors import CannotStart, DiscoveryFailed
from gpuledger.agent.system import pidfds
from gpuledger.agent.vendors.survey import Survey
from gpuledger.api.agent_paths import NODE
from gpuledger.api.agent_socket import NodeInfo
from gpuledger.api.errors import Refusal
from gpuledger.api.requests.claims import ReleaseRequest
from gpuledger.api.requests.reports import GpuReport
from gpuledger.api.views.claims import ClaimView
from gpuledger.api.views.fleet import Fleet
from gpuledger.api.views.schedulers import outside_scheduler
from gpuledger.api.views.tokens import ServiceView
from gpuledger.cli import options
from gpuledger.cli.commands.operator import bug_report
from gpuledger.cli.output.printing import count, print_json, say
from gpuledger.client import cleartext, connect, paths
from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint, route
from gpuledger.client.errors import CallFailed, Refused

MAX_SKEW_SECONDS = 2
CALL_SECONDS = 10
START_SECONDS = 60
END_SECONDS = 20

_RETRY = "fix that, and run doctor again"

# Prints its claim's id, and then runs until it is signalled or its input ends.
_WAITER = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_DFL)
print(os.environ["GPULEDGER_CLAIM"], flush=True)
sys.stdin.read()
"""


class Finding(msgspec.Struct):
    check: str
    result: Literal["ok", "warn", "FAIL"]
    detail: str
    fix: str | None = None


@click.command()
@click.option(
    "--report",
    "report_path",
    metavar="[FILE]",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    is_flag=False,
    flag_value="gpuledger-report.json",
    help="Also run a task on each free GPU, and write a file for a bug report. It holds no secret, "
    "user name or command line.  [default FILE: gpuledger-report.json]",
)
@options.as_json
def doctor(report_path: Path | None, as_json: bool) -> None:
    """Check that this node isolates and ends tasks, and name each fix.

    Each proof is a task with no GPUs, which shows in the log. It exits with 1 if a check fails.

    \b
    gpuledger doctor
    gpuledger doctor --report
    """
    findings: list[Finding] = []
    for finding in chain(_findings(), _report(report_path, findings) if report_path else ()):
        findings.append(finding)
        if not as_json:
            say(f"{finding.result:4}  {finding.check:9}  {finding.detail}")
            if finding.fix:
                say(f"{'':17}Fix: {finding.fix}")
    healthy = all(finding.result != "FAIL" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "checks": findings})
    sys.exit(0 if healthy else 1)


def _findings() -> Iterator[Finding]:
    agent, path = None, paths.agent_socket() or str(paths.default_socket())
    through_agent = Client(Endpoint(socket=path), CALL_SECONDS)
    try:
        agent = through_agent.get(NODE, NodeInfo)
        yield Finding("agent", "ok", f"node {agent.node}, on {path}")
    except CallFailed as error:
        fix = "start `gpuledger agent` or `gpuledger up` as root"
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            fix = "this pod has no agent; run doctor in the node's gpuledger-agent pod"
        yield Finding("agent", "FAIL", str(error), fix)
    yield from _driver(agent)
    if agent and (scheduler := outside_scheduler(agent)):
        yield Finding("cgroups", "ok", f"not used: {scheduler} runs this node")
        for trouble in agent.scheduler_troubles:
            yield Finding("scheduler", "FAIL", trouble.problem, trouble.fix)
        if not agent.scheduler_troubles:
            yield Finding("scheduler", "ok", f"the agent follows the jobs of {scheduler}")
        yield from _service(through_agent, agent)
        yield _tokens(through_agent, agent)
        return
    yield _kernel()
    yield _cgroups(agent)
    client = through_agent if agent else None
    yield from _service(client, agent)
    yield _tokens(client, agent)
    yield _isolation(agent, path)
    yield _ending(client, path)


def _report(path: Path, earlier: list[Finding]) -> Iterator[Finding]:
    # Only each check's result: its words can hold a login, a home directory or a URL.
    checks: list[tuple[str, str]] = [(finding.check, finding.result) for finding in earlier]
    report = bug_report.gather(checks)
    for trial in report.tasks:
        yield _trial(trial)
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    except OSError as error:
        yield Finding(
            "report", "FAIL", f"cannot write {path}: {error.strerror}", "name another file"
        )
    else:
        yield Finding("report", "ok", f"wrote {path}; `gpuledger up --inventory` can replay it")


def _trial(trial: bug_report.Trial) -> Finding:
    detail = f"GPU {trial.index}: {trial.detail}"
    if trial.result == "ok":
        return Finding("task", "ok", detail)
    if trial.result == "skipped":
        return Finding("task", "warn", detail, "run doctor again when it is free")
    return Finding("task", "FAIL", detail, "read the agent's log, and send the report")


def _driver(agent: NodeInfo | None) -> Iterator[Finding]:
    if agent is None:
        try:
            survey = asyncio.run(_survey())
            cards = count(len(survey.cards), "GPU")
            yield Finding("driver", "ok", f"{survey.driver}, with {cards}")
        except DiscoveryFailed as error:
            fix = "install or reload the GPU's driver, or use --simulate"
            yield Finding("driver", "FAIL", str(error), fix)
        return
    gpus = agent.inventory.gpus
    if any(gpu.simulated for gpu in gpus):
        fix = "real ones need an NVIDIA or AMD card, and no --simulate, --inventory or --sysfs"
        yield Finding("driver", "warn", "the GPUs are simulated", fix)
    else:
        yield Finding("driver", "ok", f"{agent.inventory.driver}, with {count(len(gpus), 'GPU')}")
    shown_later = set(map(str, agent.scheduler_troubles))
    for warning in (each for each in agent.inventory.warnings if each not in shown_later):
        yield Finding("discovery", "FAIL", warning, "fix the cause; the agent retries by itself")
    for gpu in gpus:
        if gpu.problem and not any(other.parent == gpu.uuid for other in gpus):
            fix = "check the device, and the kernel's log; it is offered again once it is healthy"
            yield Finding("health", "FAIL", f"GPU {gpu.index}: {gpu.problem}", fix)
    sound = [gpu for gpu in gpus if not gpu.problem]
    if indexes := ", ".join(str(gpu.index) for gpu in sound if gpu.minor is None):
        detail = f"GPU {indexes}: no minor number, as on WSL, so no rule can confine a task"
        yield Finding("limits", "warn", detail, "such a GPU is handed out only with --enforce none")
    if indexes := ", ".join(str(gpu.index) for gpu in sound if gpu.memory_mib is None):
        detail = f"GPU {indexes}: no memory size, as when a GPU shares the host's memory"
        yield Finding("limits", "warn", detail, "ask for a part with --share, not --gpu-memory")


async def _survey() -> Survey:
    from gpuledger.daemon.implementations import real_vendor  # slow to import

    vendor = real_vendor(socket.gethostname())
    try:
        return await vendor.survey()
    finally:
        await vendor.close()


def _kernel() -> Finding:
    try:
        pidfds.require()
    except CannotStart as error:
        return Finding("kernel", "FAIL", str(error), "upgrade the kernel, or allow those calls")
    return Finding("kernel", "ok", f"Linux {platform.release()}, with pidfds")


def _cgroups(agent: NodeInfo | None) -> Finding:
    mounts = files.mounts()
    versions = [name for name, key in (("v2", "v2"), ("v1 devices", "devices")) if key in mounts]
    if not versions:
        fix = "mount cgroup2 on /sys/fs/cgroup; in a container, bind the host's and be privileged"
        return Finding("cgroups", "FAIL", "neither v2 nor v1's devices controller is mounted", fix)
    if agent and agent.enforcement == "none":
        fix = "run the agent as root, without --enforce none"
        return Finding("cgroups", "FAIL", "the agent enforces nothing", fix)
    in_use = f"; the agent uses {agent.enforcement}" if agent else ""
    return Finding("cgroups", "ok", f"{' and '.join(versions)} mounted{in_use}")


def _service(client: Client | None, agent: NodeInfo | None) -> Iterator[Finding]:
    try:
        client = client or Client(connect.endpoint(), CALL_SECONDS)
        asked = datetime.now(UTC)
        fleet = client.get(route("/v1/status", node=agent and agent.node), Fleet)
        answered = datetime.now(UTC)
    except (CallFailed, Refusal) as error:
        fix = "start `gpuledger serve`, and check the agent's GPULEDGER_URL, token and CA file"
        if isinstance(error, Refused) and error.code == "no_such_node":
            fix = "the service has not taken this node's report; the agent's log says why"
        yield Finding("service", "FAIL", str(error), fix)
        yield Finding("clock", "warn", "not checked", "fix the service check first")
        return
    if agent and agent.trouble:
        yield Finding("service", "FAIL", agent.trouble, "see the agent's log")
    elif fleet.breaks:
        fix = "review it and the tokens in `gpuledger status`, then `gpuledger audit acknowledge`"
        yield Finding("service", "warn", "its log has a recorded break", fix)
    else:
        yield Finding("service", "ok", f"it answers, at position {fleet.position}")
    skew = max((asked - fleet.at).total_seconds(), (fleet.at - answered).total_seconds(), 0)
    if fleet.clock_warning:
        yield Finding("clock", "FAIL", fleet.clock_warning, "`gpuledger clock` shows each clock")
    elif skew > MAX_SKEW_SECONDS:
        fix = f"run NTP on {socket.gethostname()} and the service: this clock dates late releases"
        yield Finding("clock", "FAIL", f"{skew:.0f} s from the service's", fix)
    else:
        yield Finding("clock", "ok", f"within {MAX_SKEW_SECONDS} s of the service's")


def _tokens(client: Client | None, agent: NodeInfo | None) -> Finding:
    """Looks at the agent's URL, at this shell's, and at where the service listens."""
    try:
        warning = (agent and agent.cleartext) or cleartext.of_urls(os.getenv("GPULEDGER_URL", ""))
        if not warning:
            client = client or Client(connect.endpoint(), CALL_SECONDS)
            warning = cleartext.of_urls(client.endpoint.url)
            warning = warning or client.get("/v1/service", ServiceView).cleartext
    except (CallFailed, Refusal, ValueError):
        return Finding("tokens", "warn", "not checked", "start the service, or upgrade it")
    if warning:
        return Finding("tokens", "warn", warning, cleartext.FIX)
    return Finding("tokens", "ok", "they are encrypted, or stay on this machine")


def _isolation(agent: NodeInfo | None, path: str) -> Finding:
    if agent is None or agent.enforcement == "none":
        return Finding("isolation", "FAIL", "not proved", "it needs an agent that enforces")
    devices = list(dict.fromkeys(filter(None, map(_device, agent.inventory.gpus))))
    if not devices:
        return Finding("isolation", "warn", "no device to try", "give this node a usable GPU")
    inside = _start_task(path, *choice.PROBE, *devices)
    results, stderr = inside.communicate("")
    if inside.returncode:
        return Finding("isolation", "FAIL", f"not proved: {stderr.strip()}", _RETRY)
    for device, result in zip(devices, map(int, results.split()), strict=True):
        if result != errno.EPERM:
            detail = f"a task with no GPUs was not denied {device}: {os.strerror(result)}"
            return Finding("isolation", "FAIL", detail, "restart the agent, and read its log")
    denied = count(len(devices), "device")
    return Finding("isolation", "ok", f"a task with no GPUs was denied {denied}, with EPERM")


def _ending(client: Client | None, path: str) -> Finding:
    if client is None:
        return Finding("ending", "FAIL", "not proved", "it needs an agent")
    with _start_task(path, sys.executable, "-I", "-S", "-c", _WAITER) as task:
        assert task.stdout
        try:
            has_output = select.select([task.stdout], [], [], START_SECONDS)[0]
            if not (claim := has_output and task.stdout.readline().strip()):
                task.terminate()
                why = task.communicate()[1].strip() or "the task did not start"
                return Finding("ending", "FAIL", f"not proved: {why}", _RETRY)
            release = route("/v1/claims/{}/release", claim)
            releasing = client.call("POST", release, ClaimView, ReleaseRequest("doctor's proof"))
            status = task.wait(END_SECONDS)
            change = route("/v1/claims/{}", claim, after=releasing.position, wait=CALL_SECONDS // 2)
            state = client.get(change, ClaimView).state
        except CallFailed as error:
            return Finding("ending", "FAIL", f"not proved: {error}", _RETRY)
        except subprocess.TimeoutExpired:
            detail = f"a released task was still running after {END_SECONDS} s"
            return Finding("ending", "FAIL", detail, "read the agent's log, and upgrade the agent")
    if (status, state) != (128 + signal.SIGTERM, "released"):
        detail = f"a released task gave status {status}, and its claim is {state}"
        return Finding("ending", "FAIL", detail, "read the agent's log")
    return Finding("ending", "ok", "a released task was ended with SIGTERM, and its claim closed")


def _start_task(socket_path: str, *command: str) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-m", "gpuledger", "run", "--gpus", "0", "--", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "GPULEDGER_SOCKET": socket_path},
    )


def _device(gpu: GpuReport) -> str | None:
    return gpu.device if gpu.device and os.path.exists(gpu.device) else None
