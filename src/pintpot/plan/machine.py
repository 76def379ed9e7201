"""The machine to plan for: the real one, as the settings cap it or imagine it otherwise."""

from dataclasses import dataclass, field, replace

from pintpot.errors import SettingsError
from pintpot.placement import Card
from pintpot.plan import catalogue, gpus, wsl
from pintpot.plan.hardware import Hardware
from pintpot.plan.units import GIB, counted
from pintpot.settings import Settings

LEAST_CAPABILITY = 80
RAM_BITS = 6  # of what is free, that count: the rest wanders from run to run


@dataclass(frozen=True)
class Machine:
    cores: int
    ram: int  # bytes that a plan may take
    cards: tuple[Card, ...] = ()  # a plan may take each one's free_bytes
    bandwidths: dict[int, float] = field(default_factory=dict)  # where the driver tells them
    why_no_cards: str = ""
    warnings: tuple[str, ...] = ()
    wsl: bool = False
    more_ram: str = ""  # how to get it, where a setting of the system's holds it back

    @property
    def unified(self) -> bool:
        return any(card.unified for card in self.cards)

    def without_cards(self, why: str, warn: bool) -> "Machine":
        warning = (f"Running on the CPU. {why}",) if warn else ()
        return replace(self, cards=(), why_no_cards=why, warnings=self.warnings + warning)


def asks_for_a_card(settings: Settings) -> bool:
    placed = settings.n_gpu_layers or settings.tensor_split or settings.expert_cache
    return (
        bool(placed) or settings.n_cpu_moe is not None or settings.device in ("cuda", "interpret")
    )


def too_old(card: Card) -> str:
    return (
        f"The {card.name} (sm_{card.capability}) is too old for pintpot's kernels, which need an "
        "RTX 30 card or later. llama.cpp can use it."
    )


def find_machine(settings: Settings, hardware: Hardware, imagined: bool) -> Machine:
    """If `imagined`, --vram, --gpu and --ram replace what is here. Otherwise they only cap it."""
    dropped = max(0, hardware.available_ram.bit_length() - RAM_BITS)
    ram = hardware.available_ram >> dropped << dropped
    if settings.ram:
        ram = settings.ram if imagined else min(hardware.available_ram, settings.ram)
    more_ram = wsl.MEMORY_ADVICE if hardware.wsl and ram != settings.ram else ""
    machine = Machine(hardware.cores, ram, wsl=hardware.wsl, more_ram=more_ram)
    if settings.device in ("cpu", "reference"):
        return machine.without_cards(f"--device {settings.device} was given", warn=False)
    if settings.n_gpu_layers == 0:
        return machine.without_cards("-ngl 0 was given", warn=False)

    if settings.device == "interpret" or (imagined and (settings.vram or settings.gpu)):
        machine = _with_imagined_cards(machine, settings, imagined)
    else:
        machine = _with_real_cards(machine, settings)
    return _usable(machine, settings) if machine.cards else machine


def _with_imagined_cards(machine: Machine, settings: Settings, imagined: bool) -> Machine:
    sizes = list(settings.vram or (() if settings.gpu else (24 * GIB,)))
    if settings.device == "interpret" and len(sizes) == 1 and not settings.gpu:
        sizes *= max(len(settings.tensor_split or ()), settings.main_gpu + 1)
    cards = catalogue.imagine(settings.gpu or (), sizes)
    if not cards:
        return machine.without_cards("--vram 0 was given", warn=False)
    if cards[0].unified and imagined and not settings.ram:
        machine = replace(machine, ram=cards[0].total_bytes)
    return replace(machine, cards=tuple(cards))


def _with_real_cards(machine: Machine, settings: Settings) -> Machine:
    if settings.gpu:
        note = "--gpu names cards for `pintpot plan`. This run uses the ones that are here."
        machine = replace(machine, warnings=(note,))
    found = gpus.survey()
    if found.obstacle:
        if found.seen or asks_for_a_card(settings) or any(settings.vram or ()):
            return machine.without_cards(found.obstacle, warn=True)
        return machine.without_cards("no NVIDIA card was found", warn=False)
    cards = list(found.cards)
    if settings.vram:
        pairs = zip(cards, settings.vram, strict=False)
        cards = [replace(card, free_bytes=min(card.free_bytes, cap)) for card, cap in pairs]
        machine = _warn_of_extras(machine, "--vram", len(settings.vram), len(cards))
    return replace(machine, cards=tuple(cards), bandwidths=found.bandwidths)


def _usable(machine: Machine, settings: Settings) -> Machine:
    """A card that cannot be used stays in the list, with nothing free: -ts and -mg count it."""
    count = len(machine.cards)
    if settings.main_gpu >= count:
        raise SettingsError(
            f"--main-gpu {settings.main_gpu} is not among this machine's {counted(count, 'card')}. "
            "They are numbered from 0."
        )
    if settings.tensor_split and not any(settings.tensor_split[:count]):
        raise SettingsError(
            f"--tensor-split gives nothing to the {counted(count, 'card')} here. Leave it out."
        )
    machine = _warn_of_extras(machine, "--tensor-split", len(settings.tensor_split or ()), count)
    old = [card for card in machine.cards if card.capability < LEAST_CAPABILITY]
    if len(old) == count:
        return machine.without_cards(too_old(old[0]), warn=True)

    def budget(card: Card) -> int:
        allowed = int(card.total_bytes * (settings.gpu_memory_utilization or 1))
        return 0 if card in old else min(card.free_bytes, allowed)

    cards = tuple(replace(card, free_bytes=budget(card)) for card in machine.cards)
    return replace(machine, cards=cards, warnings=(*machine.warnings, *map(too_old, old)))


def _warn_of_extras(machine: Machine, flag: str, given: int, cards: int) -> Machine:
    if given <= cards:
        return machine
    note = f"{flag} has {given} values for {counted(cards, 'card')}. The rest are not used."
    return replace(machine, warnings=(*machine.warnings, note))
