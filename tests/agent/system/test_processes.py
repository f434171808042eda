import pwd
from types import SimpleNamespace

from gpuledger.agent.system import processes


async def test_a_login_is_reused_only_for_its_own_uid_and_for_a_moment(monkeypatch):
    names, now = {1: "alice", 2: "bob"}, 0
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_name=names[uid]))
    monkeypatch.setattr(processes, "monotonic", lambda: now)
    monkeypatch.setattr(processes, "_last_login", (-1, "", 0))
    assert [await processes.login_of(uid) for uid in (1, 3, 2)] == ["alice", "uid-3", "bob"]
    names[2] = "carol"
    assert await processes.login_of(2) == "bob"
    now = 1
    assert await processes.login_of(2) == "carol"
