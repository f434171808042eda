"""An ordinary claim takes its quota back from its owner's preemptible ones, which then borrow."""

from collections.abc import Sequence

from gpuledger.core.events import ClaimBorrowing, ClaimReserved, Fact
from gpuledger.core.records import Claim
from gpuledger.core.scheduling.quotas import Ceiling, accounts_of
from gpuledger.core.state import State


def displaced(
    state: State, ceilings: Sequence[Ceiling], grants: Sequence[ClaimReserved]
) -> list[Fact]:
    """The ceilings count only what is held firmly. The oldest claims keep their place in them."""
    over: dict[str, None] = {}
    for ceiling in ceilings:
        if not state.quotas.holds_preemptibly(ceiling.account):
            continue
        taken = [(gpu.model, grant.share_milli) for grant in grants for gpu in grant.gpus]
        for claim in sorted(_within(state, ceiling), key=lambda claim: claim.reserved_at):
            its = [(gpu.model, claim.share_milli) for gpu in claim.gpus]
            if any(ceiling.covers(model) for model, _ in its) and ceiling.is_passed_by(taken + its):
                over[claim.id] = None
            elif claim.id not in over:
                taken += its
    return [ClaimBorrowing(claim) for claim in over]


def _within(state: State, ceiling: Ceiling) -> list[Claim]:
    claims = (state.claims[claim] for here in state.preemptible.values() for claim in here)
    return [
        c for c in claims if not c.borrowed and ceiling.account in accounts_of(c.owner, c.project)
    ]
