"""A real slurmctld and slurmd for one node, in a network namespace with only loopback."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness.daemons import Daemon, clean_environment

# The second address is there because getaddrinfo takes 127.0.0.1 alone for no network at all.
_NAMESPACE = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo && exec cat"


class Slurm:
    def __init__(self, directory, namespace):
        self.environment = clean_environment(SLURM_CONF=directory / "slurm.conf")
        self.inside = ["nsenter", f"--net=/proc/{namespace}/ns/net"]

    def run(self, *words, check=True, prefix=()):
        command = [*self.inside, *prefix, *map(str, words)]
        done = subprocess.run(
            command, env=self.environment, cwd="/tmp", capture_output=True, text=True, timeout=60
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout


@contextmanager
def running_slurm(directory, gpu_files, **more):
    """`gpu_files` are the File of each line of gres.conf, and stand for one GPU each."""
    directory = Path(directory)
    _configure(directory, gpu_files, more)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        keeper = stack.enter_context(
            subprocess.Popen(["unshare", "--net", "sh", "-c", _NAMESPACE], **pipes)
        )
        keeper.stdout.readline()
        slurm = Slurm(directory, keeper.pid)
        files = [
            f"--{kind}={directory}/munge.{kind}"
            for kind in ("key-file", "socket", "pid-file", "seed-file")
        ]
        for command, is_ready in (
            (["munged", "--foreground", "--force", *files], (directory / "munge.socket").exists),
            (["slurmctld", "-D"], lambda: "UP" in slurm.run("scontrol", "ping", check=False)),
            (["slurmd", "-D"], lambda: slurm.run("sinfo", "-ho", "%t", check=False) == "idle\n"),
        ):
            log = directory / f"{command[0]}.log"
            stack.enter_context(Daemon([*slurm.inside, *command], slurm.environment, log, is_ready))
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--partition=all", "--signal=KILL", "--full", check=False)


def _configure(directory, gpu_files, more):
    directory.mkdir(0o755)
    (key := directory / "munge.key-file").touch(0o600)
    key.write_bytes(os.urandom(128))
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "private",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={directory}/munge.socket,cred_expire=5",
        "StateSaveLocation": directory / "state",
        "SlurmdSpoolDir": directory / "spool",
        "SlurmctldPidFile": directory / "slurmctld.pid",
        "SlurmdPidFile": directory / "slurmd.pid",
        "ProctrackType": "proctrack/pgid",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
        "SlurmdParameters": "config_overrides",
        "GresTypes": "gpu",
        **more,
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:{len(gpu_files)}",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    for name in ("state", "spool"):
        (directory / name).mkdir(0o755)
    (directory / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    (directory / "gres.conf").write_text("".join(f"Name=gpu File={file}\n" for file in gpu_files))
    (directory / "plugstack.conf").touch()
