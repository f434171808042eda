"""Quotas, who belongs to which project, and what each user and project holds against them."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gpuledger.core.model.claim import Claim
from gpuledger.core.model.fields import WHOLE, from_thousandths
from gpuledger.core.model.model_names import Model, is_called
from gpuledger.core.model.quota import DEFAULT, Account, Quota, accounts_of


class Ceiling(NamedTuple):
    """One quota's limit on GPUs held at once, of one model or of all. Amounts are thousandths."""

    account: Account
    model: str | None
    limit: int
    held: int
    kept_for: str | None = None  # a waiter that keeps the rest of the quota: see quota_waits.py

    def is_exceeded_by(self, wanted: Iterable[tuple[Model, int]]) -> bool:
        more = _of_model(wanted, self.model)
        return more > self.room_after(())

    def covers(self, model: Model) -> bool:
        return self.model is None or is_called(model, self.model)

    def room_after(self, taken: Iterable[tuple[Model, int]]) -> int:
        return 0 if self.kept_for else max(0, self.limit - self.held - _of_model(taken, self.model))

    def __str__(self) -> str:
        kind = f" of model {self.model}" if self.model else ""
        gpus = f"{from_thousandths(self.limit)} GPU{'' if self.limit == WHOLE else 's'}{kind}"
        held = f", and holds {from_thousandths(self.held)}" if self.held else ""
        kept = f"; the rest is kept for claim {self.kept_for}" if self.kept_for else ""
        return f"{' '.join(self.account)} has a quota of {gpus} at once{held}{kept}"


class Quotas:
    def __init__(self) -> None:
        self.given: dict[Account, Quota] = {}
        self.members: dict[str, frozenset[str]] = {}  # any other project is open to all
        self._held: dict[Account, dict[tuple[Model, bool], int]] = {}  # by model and preemptible

    def count(self, claim: Claim, sign: int) -> None:
        for account in () if claim.scheduler else accounts_of(claim.owner, claim.project):
            held = self._held.setdefault(account, {})
            for gpu in claim.gpus:
                key = gpu.model, claim.preemptible
                held[key] = held.get(key, 0) + sign * gpu.counts_as(claim.share_milli)
            if sign < 0 and not any(held.values()):
                del self._held[account]

    def held(self, account: Account, *, preemptible_too: bool) -> list[tuple[Model, int]]:
        held = self._held.get(account, {}).items()
        return [
            (model, milli)
            for (model, preemptible), milli in held
            if preemptible_too or not preemptible
        ]

    def held_preemptibly(self, account: Account) -> list[tuple[Model, int]]:
        return [
            (model, milli)
            for (model, preemptible), milli in self._held.get(account, {}).items()
            if preemptible
        ]

    def in_force(self, account: Account) -> Quota | None:
        """The account's own quota, with what it leaves out filled in from the default one."""
        own, default = self.given.get(account), self.given.get((account[0], DEFAULT))
        return _with_defaults(own, default) if own and default else own or default

    def budget_milli(self, account: Account) -> int | None:
        quota = self.in_force(account)
        return quota.budget_milli if quota else None

    def over(self, owner: str, project: str | None) -> Iterator[tuple[Account, Quota]]:
        """The quotas that apply to a claim of this owner and project, with defaults filled in."""
        for account in accounts_of(owner, project) if self.given else ():
            if quota := self.in_force(account):
                yield account, quota

    def ceilings(self, owner: str, project: str | None, preemptible: bool) -> list[Ceiling]:
        """The limits on a new claim. Preemptible claims do not count against an ordinary one."""
        found = []
        for account, quota in self.over(owner, project):
            held = self.held(account, preemptible_too=preemptible)
            for model, limit in [(None, quota.gpus_milli), *quota.models_milli.items()]:
                if limit is not None:
                    found.append(Ceiling(account, model, limit, _of_model(held, model)))
        return found

    def shortest(
        self, limit: Literal["duration", "idle"], owner: str, project: str | None
    ) -> float | None:
        limits = (getattr(quota, limit) for _, quota in self.over(owner, project))
        return min(filter(None, limits), default=None)


def _of_model(amounts: Iterable[tuple[Model, int]], name: str | None) -> int:
    return sum(milli for model, milli in amounts if name is None or is_called(model, name))


def _with_defaults(own: Quota, default: Quota) -> Quota:
    given = {f: value for f in own.__struct_fields__ if (value := getattr(own, f)) is not None}
    return replace(default, **given | {"models_milli": default.models_milli | own.models_milli})
