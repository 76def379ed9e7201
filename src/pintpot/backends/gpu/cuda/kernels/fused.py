"""Runs several kernels in one launch, so that a small one costs no launch of its own.

Each part takes a run of the launch's programs. A part that needs an earlier one's results waits
until a counter says that all of that one's programs have finished, and can fetch its weights
meanwhile. That cannot deadlock, since a GPU starts programs in the order of their numbers.

A part is a function of its program's number, `after`, its arguments, its constants and ARCH.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.ptx import gdc_wait, trap

After = tuple[tensor, ...]
"""The counter to wait for, and the count that it must reach. Empty for a part that needs none."""

MAX_POLLS = constexpr(1 << 21)
"""About a second, after which the launch fails. A wait should take microseconds."""


@triton.jit
def wait(after: "After", ARCH: constexpr) -> None:
    """A part calls this before it writes, or reads any activation."""
    gdc_wait(ARCH)
    if len(after):
        polls = 0
        while tl.atomic_add(after[0], 0, sem="acquire") < after[1]:
            polls += 1
            if polls == MAX_POLLS:
                trap(ARCH)


@triton.jit
def run(
    counters: tensor,
    ends: "tuple[tensor, ...]",
    arguments: "tuple[tuple[tensor, ...], ...]",
    FUNCTIONS: constexpr,
    CONSTANTS: constexpr,
    AFTER: constexpr,
    ARCH: constexpr,
) -> None:
    """Part i has the programs up to ends[i], and waits for part AFTER[i] unless that is -1."""
    program, starts = tl.program_id(0), (0,) + ends  # noqa: RUF005
    for part in tl.static_range(len(ends)):
        if (program >= starts[part]) & (program < ends[part]) if len(ends) > 1 else True:
            after = ()
            if AFTER[part] >= 0:
                after = (counters + AFTER[part], ends[AFTER[part]] - starts[AFTER[part]])
            FUNCTIONS[part](program - starts[part], after, *arguments[part], *CONSTANTS[part], ARCH)
            if _is_awaited(part, AFTER):
                tl.debug_barrier()  # one thread counts for all
                tl.atomic_add(counters + part, 1, sem="release")


@triton.constexpr_function
def _is_awaited(part: int, after: tuple[int, ...]) -> bool:
    return any(each == part for each in after)
