"""Which of a hub repository's quants to download.

A header is 11 MB, so only a few are read: the files are bisected by size.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pintpot.errors import ModelError, PintpotError, SettingsError
from pintpot.hub.download import TransferError
from pintpot.hub.files import list_quants
from pintpot.hub.repository import RepoListing, find_or_list
from pintpot.loader import load_model, with_mtp
from pintpot.loader.remote_headers import read_remote_headers
from pintpot.options import Options
from pintpot.plan.inventory import weights_in
from pintpot.plan.planner import plan_model, this_machine
from pintpot.plan.resolve import Plan
from pintpot.plan.search import kv_pairs
from pintpot.plan.yarn import scale_rope

GOOD_BITS = 3.9  # a weight: below this, answers suffer more than speed is worth
ENOUGH_BITS = 8.0  # a weight: a larger file is only slower


@dataclass(frozen=True)
class Quant:
    name: str
    bytes: int
    verdict: str | None  # None if its header was not read


@dataclass(frozen=True)
class Recommendation:
    plan: Plan  # its model names the quant
    why: str
    quants: list[Quant]  # smallest first


def recommend(options: Options, repo: str) -> Recommendation | None:
    """None if the repository offers no choice, or its model is here already."""
    listing = find_or_list(repo, None)
    return recommend_from(listing, options) if isinstance(listing, RepoListing) else None


def recommend_from(listing: RepoListing, options: Options) -> Recommendation | None:
    """None if the repository offers no choice."""
    if len(list_quants(listing.files)) < 2:
        return None
    return _Quants(options, listing.repo, listing).recommend()


class _Quants:
    def __init__(self, options: Options, repo: str, listing: RepoListing) -> None:
        self._options, self._repo, self._listing = options, repo, listing
        self._machine = this_machine(options, imagined=True)
        quants = list_quants(listing.files).items()
        self._files = {name: [listing.files[path] for path in paths] for name, paths in quants}
        self._sizes = {name: sum(f.size for f in files) for name, files in self._files.items()}
        self._outcomes: dict[str, Plan | PintpotError] = {}
        self._weights = self._wanted_context = 0

    def recommend(self) -> Recommendation:
        name, why = self._choose()
        plan = self._plan(name)
        if isinstance(plan, PintpotError):
            raise type(plan)(f"Even the smallest quant, {name}, does not fit. {plan}")
        names = sorted(self._sizes, key=self._sizes.__getitem__)
        return Recommendation(
            plan, why, [Quant(n, self._sizes[n], self._verdict(n)) for n in names]
        )

    def _choose(self) -> tuple[str, str]:
        prefer = self._options.fit.prefer
        if self._machine.gpus and prefer != "quality":
            # A file that leaves room for f16 also leaves it for a desktop, drafts and images.
            for most in (math.inf,) if prefer == "speed" else (0, kv_pairs.NEARLY_EXACT):
                name = self._largest(partial(self._is_on_gpus, most))
                if name and (prefer == "speed" or self._bits(name) >= GOOD_BITS):
                    return name, "the largest that fits on the GPU whole, with all the context"
        name = self._largest(self._is_whole)
        if name and prefer == "speed":
            good = next((n for n in self._usable() if self._bits(n) >= GOOD_BITS), name)
            if self._sizes[good] < self._sizes[name] and isinstance(self._plan(good), Plan):
                return good, "the smallest at about 4 bits a weight, since each token reads RAM"
        if name:
            return name, "the largest worth having that fits with all the context"
        if not self._usable():
            raise ModelError(str(next(iter(self._outcomes.values()))))
        return self._usable()[0], "the smallest, since none fits with all the context"

    def _largest(self, good: Callable[[Plan], bool]) -> str | None:
        def too_large(name: str) -> bool:
            plan = self._plan(name)
            return not (isinstance(plan, Plan) and good(plan))

        while True:
            names = self._usable()
            count = bisect_left(names, True, key=too_large)
            if names == self._usable():  # otherwise a header ruled out some of them
                return names[count - 1] if count else None

    def _usable(self) -> list[str]:
        """By size: those not known to be unreadable, up to the first that has bits enough."""
        names = []
        for name in sorted(self._sizes, key=self._sizes.__getitem__):
            if not isinstance(self._outcomes.get(name), ModelError):
                names.append(name)
                if self._bits(name) >= ENOUGH_BITS:
                    break
        return names

    def _plan(self, name: str) -> Plan | PintpotError:
        if name not in self._outcomes:
            options = self._options.with_values(model=f"{self._repo}:{name}")
            try:
                checkpoint = read_remote_headers(self._listing, self._files[name])
                model = load_model(checkpoint)
                self._weights = weights_in(checkpoint.tensors.values())
                checkpoint = with_mtp(
                    options.model, options.speculation, checkpoint, download=False
                )
                longest = scale_rope(options, checkpoint, model).max_context
                self._wanted_context = min(options.fit.ctx_size or longest, longest)
                self._outcomes[name] = plan_model(options, checkpoint, model, self._machine)
            except TransferError:  # which says nothing about this file
                raise
            except (ModelError, SettingsError) as error:
                self._outcomes[name] = error
        return self._outcomes[name]

    def _bits(self, name: str) -> float:
        return 8 * self._sizes[name] / self._weights if self._weights else 0

    def _is_whole(self, plan: Plan) -> bool:
        return plan.fit.ctx_size == self._wanted_context and not plan.fit.paged_out

    def _is_on_gpus(self, most_divergence: float, plan: Plan) -> bool:
        is_given = bool(self._options.fit.cache_type_k or self._options.fit.cache_type_v)
        is_exact = is_given or kv_pairs.divergence(plan.fit.layout.codecs) <= most_divergence
        return self._is_whole(plan) and plan.fit.route == "gpus" and is_exact

    def _verdict(self, name: str) -> str | None:
        outcome = self._outcomes.get(name)
        if outcome is None:
            return None
        if not isinstance(outcome, Plan):
            return (
                f"cannot be run: {outcome}" if isinstance(outcome, ModelError) else "does not fit"
            )
        if outcome.fit.paged_out:
            return "exceeds memory, so it would be read from disk"
        return outcome.fit.headline()
