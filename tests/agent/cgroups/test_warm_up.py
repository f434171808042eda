import errno
import os
import threading

import pytest

from gpuledger.agent.cgroups import files, warm_up
from gpuledger.agent.cgroups.cgroup import Cgroup
from harness.waiting import until


def test_many_runs_share_one_thread_that_ends_with_the_move(monkeypatch):
    writers = []
    monkeypatch.setattr(files, "write", lambda *_: writers.append(threading.current_thread()))
    monkeypatch.setattr(warm_up, "LONGEST_SECONDS", 600)
    warming = warm_up.WarmUp(Cgroup("cgroup-v2", v2="/nowhere"))
    for _ in range(50):
        warming.begin()
    until(lambda: len(writers) > 3, "repeated moves")
    warming.end()
    [thread] = set(writers)
    until(lambda: not thread.is_alive(), "its end")


@pytest.mark.needs("root", "v2")
def test_the_kernel_refuses_the_move_and_so_the_agent_stays_where_it_is(machine, monkeypatch):
    errors, write = [], files.write

    def noting_errors(*arguments):
        try:
            write(*arguments)
        except OSError as error:
            errors.append(error.errno)

    os.mkdir(machine.root.v2)
    monkeypatch.setattr(files, "write", noting_errors)
    warm_up.WarmUp(machine.root).begin()
    assert until(lambda: errors)[0] == errno.EOPNOTSUPP  # which comes after the lock, unlike ESRCH
    assert not files.pids(machine.root.v2)
