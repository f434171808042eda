"""`gpuledger serve` and its kin as real processes, each ended by its own id."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuledger.client.blocking import Client
from gpuledger.client.endpoint import Endpoint
from gpuledger.client.errors import CallFailed
from harness.waiting import free_port, until

GPULEDGER = [sys.executable, "-m", "gpuledger"]
NO_LOGIN = "/nonexistent/login.json"


def clean_environment(**settings):
    """Without the settings of whoever runs this, which could point at a real service."""
    theirs = ("GPULEDGER_", "KUBERNETES_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    kept["GPULEDGER_LOGIN_FILE"] = NO_LOGIN
    kept["SSL_CERT_FILE"] = os.devnull  # no public CA is needed, and reading them slows each start
    return kept | {name: str(value) for name, value in settings.items()}


class Daemon:
    def __init__(self, command, environment, log, is_ready):
        self.command = [str(word) for word in command]
        self.environment = environment
        self.log = Path(log)
        self.process = None
        self.pids = []  # of every start
        self._is_ready = is_ready

    def start(self, *, wait=True):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                env=self.environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pids.append(self.process.pid)
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self):
        def ready():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.command} ended:\n{self.log.read_text()}")
            with suppress(CallFailed, OSError):
                return self._is_ready()
            return False

        until(ready, f"{self.command} to be ready", 90)

    def stop(self, number=signal.SIGTERM):
        if self.process is None:
            return None
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait(30)

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.stop(signal.SIGKILL)

    def peak_mib(self):
        return peak_mib(self.process.pid)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Service(Daemon):
    def __init__(
        self, directory, database=None, *flags, verb="serve", program=GPULEDGER, token=None
    ):
        Path(directory).mkdir(exist_ok=True)
        self.directory = Path(directory)
        listen = f"127.0.0.1:{free_port()}"
        self.url = f"http://{listen}"
        self.token = token or secrets.token_hex(16)
        self.admin = self.client(self.token)
        environment = clean_environment(GPULEDGER_ADMIN_TOKEN=self.token)
        if database:
            environment["GPULEDGER_DATABASE"] = database
        super().__init__(
            [*program, verb, "--listen", listen, "--data-dir", directory, *flags],
            environment,
            self.directory / "service.log",
            lambda: self.admin.get("/readyz", dict),
        )

    def leads(self):
        with suppress(CallFailed):
            return Client(Endpoint(self.url), 0.5).get("/readyz", dict)
        return False

    def client(self, token):
        return Client(Endpoint(self.url, token))

    def issue(self, name, role="user", **more):
        body = {"name": name, "role": role, **more}
        return self.admin.call("POST", "/v1/tokens", dict, body)["token"]


def peak_mib(pid):
    return _mib(pid, "VmHWM")


def cpu_seconds(pid):
    """The process's processor time, with that of its children that have ended."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def resident_mib(pid):
    return _mib(pid, "VmRSS")


def _mib(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024
