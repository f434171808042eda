from hashlib import sha256

import pytest

from gpuledger.core.log import chain, export
from gpuledger.core.log import events as ev
from gpuledger.core.log.audit import Audit
from gpuledger.core.log.chain import Entry
from gpuledger.core.log.errors import BadLog
from tests.support.ledger import ADMIN, busy_ledger

LEDGER = busy_ledger()
LINES = export.write(LEDGER.entries).splitlines(keepends=True)
HEAD = LEDGER.fold.head


def verify(lines, *checkpoints):
    audit = Audit(checkpoints)
    audit.take(list(export.read(lines)))
    return audit.finish()


def rechained(bodies):
    previous, entries = bytes(32), []
    for position, body in enumerate(bodies, 1):
        previous = sha256(previous + body.encode()).digest()
        entries.append(Entry(position, previous, body))
    return export.write(entries).splitlines()


def fault(lines, *checkpoints):
    with pytest.raises(BadLog) as caught:
        verify(lines, *checkpoints)
    return caught.value


def test_an_untouched_log_passes_with_any_of_its_checkpoints():
    assert verify(LINES, LEDGER.entries[3].head, HEAD) == HEAD


def test_what_windows_does_to_a_file_is_not_tampering():
    lines = [line.replace(b"\n", b"\r\n") for line in LINES]
    assert verify([b"\xef\xbb\xbf" + lines[0], *lines[1:], b"\r\n"]) == HEAD


@pytest.mark.parametrize("at", range(len(LINES) - 1))
def test_every_kind_of_change_is_named_by_its_first_position(at):
    before, line, following, rest = LINES[:at], LINES[at], LINES[at + 1], LINES[at + 2 :]
    edited = line.replace(b"2026", b"2025")
    assert fault([*before, edited, following, *rest]).position == at + 1
    assert fault([*before, following, *rest]).position == at + 1
    assert fault([*before, following, line, *rest]).position == at + 1
    assert fault([*before, line, line, following, *rest]).position == at + 2
    assert fault([*before, line[:40], following, *rest]).position == at + 1


def test_only_a_checkpoint_shows_a_cut_tail():
    assert verify(LINES[:7]).position == 7
    assert fault(LINES[:7], HEAD).position == 8


def test_only_a_checkpoint_shows_a_wholly_rewritten_log():
    forged = rechained(entry.body.replace("alice", "mallory") for entry in LEDGER.entries)
    assert verify(forged).position == HEAD.position
    assert "rewritten" in fault(forged, HEAD).reason


def test_two_holders_fail_even_in_a_sound_chain():
    (holder,) = LEDGER.state.claims.values()
    second = ev.ClaimReserved("f" * 16, "t", "mallory", "n1", holder.gpus, None)
    ((_, entry),) = chain.seal(HEAD, [second], ADMIN, LEDGER.now)
    found = fault([*LINES, export.write([entry])])
    assert (found.position, found.reason[:11]) == (HEAD.position + 1, "two holders")


def test_forgetting_an_unknown_identity_is_a_fault_and_no_crash():
    ((_, entry),) = chain.seal(HEAD, [ev.IdentityForgotten("nobody")], ADMIN, LEDGER.now)
    assert "no identity" in fault([*LINES, export.write([entry])]).reason


def test_an_unknown_event_stops_the_replay_with_advice():
    bodies = [entry.body.replace("claim.assigned", "claim.teleported") for entry in LEDGER.entries]
    found = fault(rechained(bodies))
    assert found.position == 3
    assert "claim.teleported" in found.reason
    assert "upgrade" in found.reason


def test_an_empty_file_is_not_a_verified_log():
    assert "no events" in fault([]).reason
