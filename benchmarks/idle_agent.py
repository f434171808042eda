"""What an agent costs while eight tasks run and nothing happens. It needs root and gcc."""

import argparse
import logging
import time
from pathlib import Path

from gpuledger.agent.system import processes
from harness.daemons import cpu_seconds
from tests.support.machine import Machine
from tests.support.standin_nvml import Driver

MOST_CPU, MOST_MB = 0.01, 80


def megabytes(pids, field):
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(text.partition(f"\n{field}:")[2].split()[0]) for text in texts) * 1024 / 1e6


def family_cpu_seconds(agent):
    return sum(cpu_seconds(member.pid) for member in agent.family())


def cost_of(agent, seconds):
    """The share of a core that it and its children use, their megabytes, and how many they are."""
    process = processes.Process.find(agent.process.pid)
    before = family_cpu_seconds(process)
    time.sleep(seconds)
    cpu = (family_cpu_seconds(process) - before) / seconds
    pids = [member.pid for member in process.family()]
    return cpu, megabytes(pids, "Rss"), len(pids)


def measure(version, seconds):
    with Machine() as machine:
        driver = Driver(machine.directory / "nvml", cards=8)
        machine.serve()
        agent = machine.start_agent("real", "--enforce", version, **driver.environment)
        for index in range(8):
            driver.set(index, processes=f"{machine.job('--gpu-ids', index).process.pid} 1000 90")
        cpu, resident, count = cost_of(agent, seconds)
    verdict = "met" if cpu < MOST_CPU and resident < MOST_MB else "MISSED"
    print(
        f"cgroup {version}: {cpu:.2%} of a core and {resident:.0f} MB resident, in {count} "
        f"processes; the limit of {MOST_CPU:.0%} and {MOST_MB} MB is {verdict}"
    )


if __name__ == "__main__":
    logging.disable()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    for version in ("v2", "v1"):
        measure(version, parser.parse_args().seconds)
