"""Whether to spend spare RAM on copies of the weights that the CPU reads faster."""

from collections.abc import Iterable
from typing import NamedTuple

from pintpot.core.tensor import Tensor
from pintpot.core.units import amount
from pintpot.formats.quants import IQ3_S_NIBBLES, QUANT_TYPES

MOST_THREADS = 8
"""More cores than this look codes up about as fast as a desktop's memory delivers them."""

NOTHING_TO_REPACK = (
    "--repack does nothing: it is for IQ3_S weights or a large output head, in a model that is all "
    "on the CPU with RAM to spare."
)


class Repacking(NamedTuple):
    growth: int = 0  # bytes that the weights gain; 0 if they stay as they are
    why: str = ""
    warnings: tuple[str, ...] = ()


def choose_repacking(
    given: bool | None, tensors: Iterable[Tensor], threads: int, spare_ram: int
) -> Repacking:
    """Each tensor's copy takes the place of its pages of the file, once it is whole."""
    sizes = [each.data.nbytes for each in tensors if each.type == "IQ3_S"]
    stored = sum(sizes)
    copy = stored // QUANT_TYPES["IQ3_S"].block_bytes * IQ3_S_NIBBLES.block_bytes
    if not stored or given is False or (given is None and threads > MOST_THREADS):
        return Repacking()
    needed = copy - stored + max(sizes)
    if needed > spare_ram:
        why = f"--repack needs {amount(needed)} of spare RAM, and this context leaves less."
        return Repacking(warnings=(f"{why} Lower -c to make room.",) if given else ())
    why = f"IQ3_S is unpacked at start, for {amount(copy - stored)} more; --no-repack starts sooner"
    return Repacking(copy - stored, why)
