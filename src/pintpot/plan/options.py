"""Every way to run a model that the user's flags allow, best first.

The order does not depend on memory, and the first option that fits is taken. So more memory can
only give a plan from earlier in the order.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pintpot.plan import kv_pairs
from pintpot.plan.costs import Subject
from pintpot.plan.layout import Layout, Route
from pintpot.plan.machine import Machine, asks_for_a_card
from pintpot.settings import Settings

# (-ub, -np), best first. A step streams every expert that is in RAM, however few its tokens.
ROOMY_BATCHES: dict[Route, tuple[tuple[int, int], ...]] = {
    "cards": ((2048, 4), (1024, 4), (512, 2)),
    "experts": ((4096, 4), (2048, 2)),
    "layers": ((1024, 2),),
    "cpu": ((1024, 4), (512, 2)),
}
LEAN_BATCHES: dict[Route, tuple[int, int]] = {
    "cards": (256, 1),
    "experts": (1024, 1),
    "layers": (256, 1),
    "cpu": (128, 1),
}
ROOMY_SNAPSHOTS = 2
CONTEXT_STEPS = 32
LEAST_CONTEXT_STEPS = 4  # unasked, never less than an eighth of the model's context


class Option(NamedTuple):
    route: Route
    layout: Layout  # with nothing placed yet
    cards: tuple[int, ...]  # positions in the machine's list


class Stage(NamedTuple):
    """The longest of these contexts that any option can hold, then the first option that can."""

    contexts: Sequence[int]  # ascending
    options: Sequence[Option]


class Options:
    def __init__(self, settings: Settings, subject: Subject, machine: Machine) -> None:
        inventory, self._subject = subject.inventory, subject
        self._settings, self._inventory, self._machine = settings, inventory, machine
        whole = inventory.context_length
        self._longest = min(settings.ctx_size or whole, whole)
        steps = range(LEAST_CONTEXT_STEPS, CONTEXT_STEPS + 1)
        self.contexts = [max(2, whole * step // CONTEXT_STEPS) for step in steps]
        if settings.ctx_size:
            self.contexts = [self._longest]
        self.codecs = kv_pairs.ladder(settings, inventory.head_sizes)
        usual = kv_pairs.ladder(settings, inventory.head_sizes, kv_pairs.NEARLY_EXACT)
        self._nearly_exact = len(usual)  # how many pairs, from the first

    def attempts(self) -> list[tuple[bool, list[Stage]]]:
        """Stages to try in turn, each with whether mapped weights may be read from disk again."""
        usual = [(False, self._stages()), (True, [Stage(self.contexts[:1], self.smallest())])]
        if self._machine.cards or self._settings.prefer != "context":
            return usual
        # RAM, unlike VRAM, is taken only as the context fills. So a long one displaces no weights
        # until a short one would have run out.
        whole = self.contexts[-1:]
        resident = (False, [Stage(whole, self._ranked(self.codecs))])
        return [resident, (True, [Stage(whole, self.smallest())]), *usual]

    def _stages(self) -> list[Stage]:
        """A later stage is tried only if nothing in the earlier ones fits."""
        if self._settings.prefer == "quality":
            return [Stage(self.contexts, self._ranked([codecs])) for codecs in self.codecs]
        everything = self._ranked(self.codecs)
        if self._settings.prefer == "speed":
            # With anything in RAM, each byte that the cache gives up holds weights instead.
            whole = [option for option in everything if option.route == "cards"]
            split = [option for option in self.compact() if option.route in ("experts", "layers")]
            first = [Stage(self.contexts, whole), Stage(self.contexts[:1], split)]
            return [*first, Stage(self.contexts, everything)]
        return [Stage(self.contexts, everything)]

    def smallest(self) -> list[Option]:
        return self._ranked(self.codecs[-1:])

    def compact(self) -> list[Option]:
        """From the smallest nearly exact cache down."""
        return self._ranked(self.codecs[self._nearly_exact - 1 :])

    def _ranked(self, codecs: Sequence[tuple[str, str]]) -> list[Option]:
        """An exact cache is worth moving experts to RAM for, but not for streaming them in small
        steps. A nearly exact one is worth those too. None is worth moving whole layers, which
        would bring attention to the CPU."""
        last_resorts = self.codecs[self._nearly_exact - 1 :]
        options: list[Option] = []
        for pair in codecs:
            is_tight = pair in last_resorts or pair == codecs[-1]
            batches = ROOMY_BATCHES["experts"][: None if is_tight else 1]
            options += self._roomy("cards", pair)
            options += self._each("experts", pair, batches, ROOMY_SNAPSHOTS)
            options += [*self._lean("cards", pair), *self._lean("experts", pair)] * is_tight
        # Unless -ngl fixes their number, each byte that the cache gives up keeps layers on a card.
        for pair in codecs if self._settings.n_gpu_layers else codecs[-1:]:
            options += self._roomy("layers", pair)
        options += self._lean("layers", codecs[-1])
        for pair in codecs:
            options += self._roomy("cpu", pair)
            options += self._lean("cpu", pair) if pair in last_resorts or pair == codecs[-1] else ()
        return list(dict.fromkeys(options))

    def _roomy(self, route: Route, codecs: tuple[str, str]) -> Iterator[Option]:
        return self._each(route, codecs, ROOMY_BATCHES[route], ROOMY_SNAPSHOTS)

    def _lean(self, route: Route, codecs: tuple[str, str]) -> Iterator[Option]:
        return self._each(route, codecs, [LEAN_BATCHES[route]], snapshots=0)

    def _each(
        self,
        route: Route,
        codecs: tuple[str, str],
        batches: Sequence[tuple[int, int]],
        snapshots: int,
    ) -> Iterator[Option]:
        if not self._allows(route):
            return
        given = self._settings
        offload = route != "cpu" and self._subject.tower and not given.no_mmproj_offload
        for tower_on_card in (True, False) if offload else (False,):
            for ubatch_size, parallel in batches:
                ubatch_size = given.ubatch_size or min(ubatch_size, self._longest)
                ubatch_size = min(ubatch_size, given.batch_size or ubatch_size)
                layout = Layout(0, codecs, ubatch_size, given.parallel or parallel, snapshots)
                layout = layout._replace(outputs=self._subject.outputs)
                for cards in self._card_sets(route):
                    yield Option(route, layout._replace(tower_on_card=tower_on_card), cards)

    def _allows(self, route: Route) -> bool:
        given, machine, depth = self._settings, self._machine, len(self._inventory.layers)
        if route == "cpu":
            return not (machine.cards and asks_for_a_card(given))
        if not machine.cards:
            return False
        if given.n_gpu_layers is not None and max(1, given.n_gpu_layers - 1) < depth:
            return route == "layers"
        sparse = self._inventory.has_experts
        if route == "cards":
            return not (sparse and given.n_cpu_moe)
        if route == "experts":  # in one pool of memory, moving a weight frees nothing
            return sparse and (
                bool(given.n_cpu_moe) or (given.n_cpu_moe is None and not machine.unified)
            )
        return given.n_gpu_layers is None and not machine.unified and depth > 1

    def _card_sets(self, route: Route) -> list[tuple[int, ...]]:
        """One card if it holds everything; else all of them, less any too small to help."""
        given, cards = self._settings, self._machine.cards
        if route == "cpu":
            return [()]
        if given.split_mode == "none":
            return [(given.main_gpu,)]
        if given.tensor_split:
            return [tuple(i for i, share in enumerate(given.tensor_split[: len(cards)]) if share)]
        largest = sorted(
            range(len(cards)), key=lambda i: (-cards[i].free_bytes, i != given.main_gpu)
        )
        sets = [tuple(sorted(largest[:count])) for count in range(len(cards), 0, -1)]
        return [(given.main_gpu,), sets[-1], *sets] if route == "cards" else sets
