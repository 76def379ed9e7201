"""The machine to plan for: the real one, as the options cap it or imagine it otherwise."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from pintpot.core.placement import Gpu
from pintpot.core.units import GIB, counted
from pintpot.errors import SettingsError
from pintpot.options.declared import FitOptions, HardwareOptions
from pintpot.plan.hardware import catalogue, nvidia, vendors, vulkan, wsl
from pintpot.plan.hardware.host import Hardware

LEAST_CAPABILITY = 80
GPU_DEVICES = "cuda", "vulkan", "interpret"
RAM_BITS = 6  # of what is free, that count: the rest wanders from run to run


@dataclass(frozen=True)
class Machine:
    cores: int
    ram: int  # bytes that a plan may take
    gpus: tuple[Gpu, ...] = ()  # a plan may take each one's free_bytes
    bandwidths: dict[int, float] = field(default_factory=dict)  # where the driver tells them
    why_no_gpus: str = ""
    warnings: tuple[str, ...] = ()
    wsl: bool = False
    more_ram: str = ""  # how to get it, where a setting of the system's holds it back
    instruction_set: str = "avx2"

    @property
    def unified(self) -> bool:
        return any(gpu.unified for gpu in self.gpus)

    def without_gpus(self, why: str, warn: bool) -> "Machine":
        warning = (f"Running on the CPU. {why}",) if warn else ()
        return replace(self, gpus=(), why_no_gpus=why, warnings=self.warnings + warning)


def asks_for_a_gpu(given: FitOptions) -> bool:
    placed = given.n_gpu_layers or given.tensor_split or given.expert_cache
    return bool(placed) or given.n_cpu_moe is not None or given.device in GPU_DEVICES


def is_too_old(gpu: Gpu) -> bool:
    return gpu.api == "cuda" and gpu.capability < LEAST_CAPABILITY


def too_old(gpu: Gpu) -> str:
    return (
        f"The {gpu.name} (sm_{gpu.capability}) is too old for the CUDA kernels, which need an "
        "RTX 30 GPU or later. --device vulkan can use it."
    )


def detect_gpus(device: str, root: Path = Path("/")) -> nvidia.DetectedGpus:
    """Those that this --device would use: CUDA's if they can run, and otherwise Vulkan's."""
    if device == "vulkan":
        return vulkan.detect(software=True, root=root)
    cuda = nvidia.detect()
    if device == "cuda" or not (cuda.obstacle or all(map(is_too_old, cuda.gpus))):
        return cuda
    other = vulkan.detect(root=root)
    if not other.obstacle:
        lost = cuda.obstacle if cuda.seen and sys.platform == "linux" else None
        return replace(other, note=lost and f"Running through Vulkan, not the faster CUDA. {lost}")
    on_bus = any(vendors.displays(root, each.pci_id) for each in (vendors.AMD, vendors.INTEL))
    if sys.platform != "linux" or (not cuda.seen and (other.seen or on_bus)):
        return replace(other, seen=other.seen or on_bus or cuda.seen or sys.platform == "darwin")
    return cuda


def find_machine(
    caps: HardwareOptions, given: FitOptions, hardware: Hardware, imagined: bool
) -> Machine:
    """If `imagined`, --vram, --gpu and --ram replace what is here. Otherwise they only cap it."""
    dropped = max(0, hardware.available_ram.bit_length() - RAM_BITS)
    ram = hardware.available_ram >> dropped << dropped
    if caps.ram:
        ram = caps.ram if imagined else min(hardware.available_ram, caps.ram)
    more_ram = wsl.MEMORY_ADVICE if hardware.wsl and ram != caps.ram else ""
    machine = Machine(
        hardware.cores,
        ram,
        wsl=hardware.wsl,
        more_ram=more_ram,
        instruction_set=hardware.instruction_set,
    )
    if given.device in ("cpu", "reference"):
        return machine.without_gpus(f"--device {given.device} was given", warn=False)
    if given.n_gpu_layers == 0:
        return machine.without_gpus("-ngl 0 was given", warn=False)

    if given.device == "interpret" or (imagined and (caps.vram or caps.gpu)):
        machine = _with_imagined_gpus(machine, caps, given, imagined)
    else:
        machine = _with_real_gpus(machine, caps, given)
    return _usable(machine, caps, given) if machine.gpus else machine


def _with_imagined_gpus(
    machine: Machine, caps: HardwareOptions, given: FitOptions, imagined: bool
) -> Machine:
    sizes = list(caps.vram or (() if caps.gpu else (24 * GIB,)))
    if given.device == "interpret" and len(sizes) == 1 and not caps.gpu:
        sizes *= max(len(given.tensor_split or ()), given.main_gpu + 1)
    gpus = catalogue.imagine(caps.gpu or (), sizes)
    if not gpus:
        return machine.without_gpus("--vram 0 was given", warn=False)
    if gpus[0].unified and imagined and not caps.ram:
        machine = replace(machine, ram=gpus[0].total_bytes)
    others = [gpu.name for gpu in gpus if gpu.api == "vulkan"]
    if others and given.device in ("cuda", "interpret"):
        raise SettingsError(f"CUDA cannot drive the {others[0]}. Leave --device out.")
    if others and gpus[0].unified and not caps.vram:  # as if its limit had been raised
        gpus[0] = replace(gpus[0], total_bytes=machine.ram, free_bytes=machine.ram)
    is_forced = given.device == "auto" and all(map(is_too_old, gpus))
    if others or is_forced or given.device == "vulkan":
        gpus = [replace(gpu, api="vulkan", capability=0) for gpu in gpus]
    return replace(machine, gpus=tuple(gpus))


def _with_real_gpus(machine: Machine, caps: HardwareOptions, given: FitOptions) -> Machine:
    if caps.gpu:
        note = "--gpu names GPUs for `pintpot plan`. This run uses the ones that are here."
        machine = replace(machine, warnings=(note,))
    found = detect_gpus(given.device)
    if found.obstacle:
        if found.seen or asks_for_a_gpu(given) or any(caps.vram or ()):
            return machine.without_gpus(found.obstacle, warn=True)
        return machine.without_gpus("no GPU was found", warn=False)
    if found.note:
        machine = replace(machine, warnings=(*machine.warnings, found.note))
    gpus = [wsl.limited(gpu) if machine.wsl else gpu for gpu in found.gpus]
    if caps.vram:
        pairs = zip(gpus, caps.vram, strict=False)
        gpus = [replace(gpu, free_bytes=min(gpu.free_bytes, cap)) for gpu, cap in pairs]
        machine = _warn_of_extras(machine, "--vram", len(caps.vram), len(gpus))
    return replace(machine, gpus=tuple(gpus), bandwidths=found.bandwidths)


def _usable(machine: Machine, caps: HardwareOptions, given: FitOptions) -> Machine:
    """A GPU that cannot be used stays in the list, with nothing free: -ts and -mg count it."""
    count = len(machine.gpus)
    if given.main_gpu >= count:
        raise SettingsError(
            f"--main-gpu {given.main_gpu} is not among this machine's {counted(count, 'GPU')}. "
            "They are numbered from 0."
        )
    if given.tensor_split and not any(given.tensor_split[:count]):
        raise SettingsError(
            f"--tensor-split gives nothing to the {counted(count, 'GPU')} here. Leave it out."
        )
    machine = _warn_of_extras(machine, "--tensor-split", len(given.tensor_split or ()), count)
    old = [gpu for gpu in machine.gpus if is_too_old(gpu)]
    if len(old) == count:
        return machine.without_gpus(too_old(old[0]), warn=True)

    def budget(gpu: Gpu) -> int:
        allowed = int(gpu.total_bytes * (caps.gpu_memory_utilization or 1))
        return 0 if gpu in old else min(gpu.free_bytes, allowed)

    gpus = tuple(replace(gpu, free_bytes=budget(gpu)) for gpu in machine.gpus)
    return replace(machine, gpus=gpus, warnings=(*machine.warnings, *map(too_old, old)))


def _warn_of_extras(machine: Machine, flag: str, given: int, gpus: int) -> Machine:
    if given <= gpus:
        return machine
    note = f"{flag} has {given} values for {counted(gpus, 'GPU')}. The rest are not used."
    return replace(machine, warnings=(*machine.warnings, note))
