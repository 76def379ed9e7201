"""What a GPU API supplies to the executor: a way to open a device, and a set of kernels."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from pintpot.backends.gpu.commands import Buffer, Command, Kernel, KernelLaunch
from pintpot.backends.gpu.device import Device
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.weights import WeightStore
from pintpot.core.ops import Attention, DeltaNet, Ops
from pintpot.core.placement import Gpu
from pintpot.core.step import Capacity
from pintpot.core.trace import LayerPart
from pintpot.errors import DeviceError, GpuStartError

TUNED_KERNELS = "tuned kernels"  # a feature, like those of a `Device`


class Recorder(Ops[Any], Protocol):
    """Operations that compute nothing: each call appends to `commands`."""

    commands: list[Command]

    def receive(self, source: Buffer, width: int) -> Any:
        """Copy a step's tables and then its hidden states from the host, and return the states."""

    def send(self, x: Any, target: Buffer) -> None:
        """Copy rows to the host: `row_stride` apart, or `operand_stride` if `norm` made them."""


class SamplingRecorder(Recorder, Protocol):
    """The recorder of a kernel set that `samples`.

    `core/candidates.py` says what must come out, and `tables.py` where everything lies.
    """

    def sample(self, logits: Any, selections: Buffer, results: Buffer) -> Buffer:
        """Apply biases and penalties in place, and write each output's guess and candidates.

        A negative id in a window stands for the guess that the output's results held before.
        Returns where the logits lie, `row_stride` apart. Nothing is copied to the host.
        """

    def embed_guesses(
        self, x: Any, results: Buffer, table: Buffer, type_name: str, scale: float
    ) -> None:
        """Overwrite each received row with the embedding of the guess in that output's results.

        The table has the weight store's layout, and may lie in pinned RAM.
        """

    def send_likeliest(self, logits: Any, target: Buffer) -> None:
        """Copy three floats to the host for each row, and each block of DRAFT_BLOCK logits.

        They are the best one's column, its logit, and the block's sum of exp(logit - best).
        """


class KernelSet(Protocol):
    """The kernels for one GPU. None of this needs the GPU itself, so the planner can use it."""

    step_sizes: tuple[int, ...]  # counts of tokens that between them launch every kernel
    samples: bool  # whether its recorder is a `SamplingRecorder`; if not, logits go to the host

    def unsupported(self, part: LayerPart) -> str | None:
        """Why the kernels cannot run it, if they cannot."""

    def page_bytes(self, layer: Attention, capacity: Capacity) -> int: ...

    def slot_bytes(self, layer: DeltaNet) -> int: ...

    def operand_stride(self, width: int) -> int: ...

    def weight_store(self) -> WeightStore: ...

    def recorder(self, layout: MemoryLayout, shape: StepShape) -> Recorder: ...

    def read_weights(self, size: int) -> KernelLaunch:
        """Reads up to that many bytes of the weights' arena, to measure the bandwidth."""


@dataclass(frozen=True)
class Platform:
    open: Callable[[Gpu], Device]
    kernel_set: Callable[[Gpu], KernelSet]
    check_stamp: Callable[[Gpu, Set[Kernel]], Path]  # exists once these have passed the self-check
    advice: str  # what to try when a GPU fails
    emulated: bool = False  # it compiles nothing, and its speed means nothing
    plain_kernel_set: Callable[[Gpu], KernelSet] | None = None  # slower, with less to go wrong
    loading_may_crash: bool = False  # the driver compiles the kernels

    @property
    def remedy(self) -> str:
        return f"{self.advice}, or use --device cpu. `pintpot doctor` checks each kernel."

    def without(self, features: Set[str]) -> "Platform":
        def open_without(gpu: Gpu) -> Device:
            device = self.open(gpu)
            device.features -= features
            return device

        plain = self.plain_kernel_set if TUNED_KERNELS in features else None
        return replace(self, open=open_without, kernel_set=plain or self.kernel_set)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """For starting and checking, where the user can still choose another device."""
        try:
            yield
        except DeviceError as error:
            raise GpuStartError(error.summary, self.remedy) from error
