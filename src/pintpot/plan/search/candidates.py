"""Every way to run a model that the user's flags allow, best first.

The order does not depend on memory. A candidate is never taken while one of a better rank fits, and
predicted speed decides within a rank.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pintpot.options.declared import FitOptions
from pintpot.plan.hardware.machine import Machine, asks_for_a_gpu
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.costs import ModelProfile
from pintpot.plan.search.kv_pairs import Pair
from pintpot.plan.search.layout import Layout, Route

# (-ub, -np), best first. A step streams every expert that is in RAM, however few its tokens.
PREFERRED_BATCHES: dict[Route, tuple[tuple[int, int], ...]] = {
    "gpus": ((2048, 4), (1024, 4), (512, 2)),
    "experts": ((4096, 4), (2048, 2)),
    "layers": ((1024, 2),),
    "cpu": ((1024, 4), (512, 2)),
}
MINIMAL_BATCHES: dict[Route, tuple[tuple[int, int], ...]] = {
    "gpus": ((256, 1),),
    "experts": ((4096, 1), (1024, 1)),
    "layers": ((256, 1),),
    "cpu": ((128, 1),),
}
PREFERRED_SNAPSHOTS = 2
CONTEXT_STEPS = 32
LEAST_CONTEXT_STEPS = 4  # without -c, never less than an eighth of the model's context


class Candidate(NamedTuple):
    route: Route
    layout: Layout  # with nothing placed yet
    gpus: tuple[int, ...]  # positions in the machine's list
    rank: int = 0  # the lowest is the best


class SearchStage(NamedTuple):
    """The longest of these contexts that any candidate can hold, then the best rank that can."""

    contexts: Sequence[int]  # ascending
    candidates: Sequence[Candidate]


class Candidates:
    def __init__(self, given: FitOptions, profile: ModelProfile, machine: Machine) -> None:
        inventory, self._subject = profile.inventory, profile
        self._given, self._inventory, self._machine = given, inventory, machine
        whole = inventory.context_length
        self._longest = min(given.ctx_size or whole, whole)
        steps = range(LEAST_CONTEXT_STEPS, CONTEXT_STEPS + 1)
        self.contexts = [max(2, whole * step // CONTEXT_STEPS) for step in steps]
        if given.ctx_size:
            self.contexts = [self._longest]
        self.codecs = kv_pairs.ladder(given, inventory.head_sizes)
        usual = kv_pairs.ladder(given, inventory.head_sizes, kv_pairs.NEARLY_EXACT)
        self._nearly_exact = len(usual)  # how many pairs, from the first

    def attempts(self) -> list[tuple[bool, list[SearchStage]]]:
        """Stages to try in turn, each with whether mapped weights may be read from disk again."""
        # In an eighth of the context, a cache of under 8 bits would free next to nothing.
        paged = self.compact() if self._machine.gpus else self.smallest()
        usual = [(False, self._stages()), (True, [SearchStage(self.contexts[:1], paged)])]
        if self._machine.gpus or self._given.prefer in ("quality", "speed"):
            return usual
        # RAM, unlike VRAM, is taken only as the context fills. So a long one displaces no weights
        # until a short one would have run out.
        whole = self.contexts[-1:]
        resident = (False, [SearchStage(whole, self._ranked(self.codecs))])
        return [resident, (True, [SearchStage(whole, self.smallest())]), *usual]

    def _stages(self) -> list[SearchStage]:
        """A later stage is tried only if nothing in the earlier ones fits."""
        if self._given.prefer == "quality":
            return [SearchStage(self.contexts, self._ranked([codecs])) for codecs in self.codecs]
        if self._given.prefer == "speed":
            # A narrow cache is the faster as it fills. With anything in RAM, each byte that it
            # gives up holds weights instead.
            compact = self.compact()
            whole = [candidate for candidate in compact if candidate.route == "gpus"]
            split = [candidate for candidate in compact if candidate.route in ("experts", "layers")]
            first = [SearchStage(self.contexts, whole), SearchStage(self.contexts[:1], split)]
            return [*first, SearchStage(self.contexts, compact)]
        longest = SearchStage(self.contexts, self._ranked(self.codecs))
        if self._given.prefer == "context" or self._given.ctx_size or self._inventory.has_experts:
            return [longest]
        return [*self._whole_on_gpus(longest.candidates), longest]

    def _whole_on_gpus(self, ranked: Sequence[Candidate]) -> list[SearchStage]:
        """Layers on the CPU make a dense model many times slower, so its context gives way."""
        whole = [each for each in ranked if each.route == "gpus"]
        exact = [each for each in whole if each.layout.codecs in self.codecs[: self._nearly_exact]]
        roomy = [each for each in exact if each.layout.snapshots]
        shorter = [SearchStage(self.contexts, each) for each in (roomy, whole)]
        return [SearchStage(self.contexts[-1:], exact), *shorter]

    def smallest(self) -> list[Candidate]:
        return self._ranked(self.codecs[-1:])

    def compact(self) -> list[Candidate]:
        """From the smallest nearly exact cache down."""
        return self._ranked(self.codecs[self._nearly_exact - 1 :])

    def _ranked(self, codecs: Sequence[Pair]) -> list[Candidate]:
        """Nearly exact caches share their ranks, and a narrower one comes after them."""
        usual = [pair for pair in codecs if pair in self.codecs[: self._nearly_exact]]
        groups = [usual] * bool(usual) + [[pair] for pair in codecs if pair not in usual]
        ranks = [way(group) for group in groups for way in (self._all_layers, self._some_layers)]
        ranks += [self._no_layers(group) for group in groups]
        return [
            candidate._replace(rank=rank)
            for rank, candidates in enumerate(ranks)
            for candidate in dict.fromkeys(candidates)
        ]

    def _all_layers(self, codecs: Sequence[Pair]) -> Iterator[Candidate]:
        """Only the last of the caches is worth small steps, or one request at a time."""
        for pair in codecs:
            batches = PREFERRED_BATCHES["experts"][: None if pair == codecs[-1] else 1]
            yield from self._preferred("gpus", pair)
            yield from self._each("experts", pair, batches, PREFERRED_SNAPSHOTS)
        yield from self._minimal("gpus", codecs[-1])
        yield from self._minimal("experts", codecs[-1])

    def _some_layers(self, codecs: Sequence[Pair]) -> Iterator[Candidate]:
        """Unless -ngl fixes their number, each byte that the cache gives up keeps layers on."""
        for pair in codecs if self._given.n_gpu_layers else codecs[-1:]:
            yield from self._preferred("layers", pair)
        yield from self._minimal("layers", codecs[-1])

    def _no_layers(self, codecs: Sequence[Pair]) -> Iterator[Candidate]:
        for pair in codecs:
            yield from self._preferred("cpu", pair)
        yield from self._minimal("cpu", codecs[-1])

    def _preferred(self, route: Route, codecs: Pair) -> Iterator[Candidate]:
        return self._each(route, codecs, PREFERRED_BATCHES[route], PREFERRED_SNAPSHOTS)

    def _minimal(self, route: Route, codecs: Pair) -> Iterator[Candidate]:
        return self._each(route, codecs, MINIMAL_BATCHES[route], snapshots=0)

    def _each(
        self,
        route: Route,
        codecs: Pair,
        batches: Sequence[tuple[int, int]],
        snapshots: int,
    ) -> Iterator[Candidate]:
        if not self._allows(route):
            return
        given = self._given
        offload = route != "cpu" and self._subject.encoder and not given.no_mmproj_offload
        offload = offload and self._machine.gpus[0].api == "cuda"  # Vulkan has no vision encoder
        for encoder_on_gpu in (True, False) if offload else (False,):
            for ubatch_size, parallel in batches:
                ubatch_size = given.ubatch_size or min(ubatch_size, self._longest)
                ubatch_size = min(ubatch_size, given.batch_size or ubatch_size)
                layout = Layout(0, codecs, ubatch_size, given.parallel or parallel, snapshots)
                layout = layout._replace(outputs=self._subject.outputs)
                for gpus in self._gpu_sets(route):
                    yield Candidate(route, layout._replace(encoder_on_gpu=encoder_on_gpu), gpus)

    def _allows(self, route: Route) -> bool:
        given, machine, depth = self._given, self._machine, len(self._inventory.layers)
        if route == "cpu":
            return not (machine.gpus and asks_for_a_gpu(given))
        if not machine.gpus:
            return False
        if given.n_gpu_layers is not None and max(1, given.n_gpu_layers - 1) < depth:
            return route == "layers"
        sparse = self._inventory.has_experts
        if route == "gpus":
            return not (sparse and given.n_cpu_moe)
        # If a GPU can reach all of RAM, moving a weight there frees nothing.
        one_pool = any(gpu.from_ram(gpu.free_bytes) >= 0.9 * machine.ram for gpu in machine.gpus)
        if route == "experts":
            return sparse and (bool(given.n_cpu_moe) or (given.n_cpu_moe is None and not one_pool))
        return given.n_gpu_layers is None and not one_pool and depth > 1

    def _gpu_sets(self, route: Route) -> list[tuple[int, ...]]:
        """Any one GPU that holds everything; all of them; and then without the smallest."""
        given, gpus = self._given, self._machine.gpus
        if route == "cpu":
            return [()]
        if given.split_mode == "none":
            return [(given.main_gpu,)]
        if given.tensor_split:
            return [tuple(i for i, share in enumerate(given.tensor_split[: len(gpus)]) if share)]
        largest = sorted(range(len(gpus)), key=lambda i: (-gpus[i].free_bytes, i != given.main_gpu))
        sets = [tuple(sorted(largest[:count])) for count in range(len(gpus), 0, -1)]
        alone = [(position,) for position in (given.main_gpu, *largest)]
        return [*alone, *sets] if route == "gpus" else sets
