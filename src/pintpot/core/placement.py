"""The contract between the planner and the GPU back end: what goes where, and what that takes."""

from dataclasses import dataclass

DRIVER_BYTES = 640 << 20
"""What a GPU's context, kernels and graphs take beside our arenas. An estimate."""


@dataclass(frozen=True)
class Gpu:
    """One GPU, found or imagined."""

    index: int  # its API's number for it
    name: str
    total_bytes: int
    free_bytes: int  # before pintpot opens it
    capability: int  # 86 for sm_86; 0 under Vulkan
    multiprocessors: int
    unified: bool = False  # its memory is the machine's RAM
    pinnable_bytes: int | None = None  # of RAM that its driver can page-lock, if that is limited
    api: str = "cuda"  # or "vulkan"
    reserved_bytes: int = 0  # of unified memory: what firmware has set aside, out of RAM's sight

    def from_ram(self, size: int) -> int:
        """How much of the machine's RAM it takes to hold that many bytes."""
        return max(0, size - self.reserved_bytes) if self.unified else 0

    def can_pin(self, size: int) -> bool:
        return self.pinnable_bytes is None or size <= self.pinnable_bytes


@dataclass(frozen=True)
class Share:
    """A GPU's run of layers, with their keys, values and state."""

    gpu: Gpu
    layers: int  # at least one
    expert_cache: int = 0  # bytes, at most, for copies of experts that live in RAM
    lends_pages: bool = False  # free pages of the KV cache hold such copies too


@dataclass(frozen=True)
class Placement:
    """The shares hold the model's last layers, in order, and the last share the output head too.

    The embedding table and any earlier layers stay in RAM, and run on the CPU. An MTP layer, and
    its routed experts, go wherever the last layer and its routed experts go.
    """

    shares: tuple[Share, ...]
    cpu_moe_layers: int = 0  # in layers numbered below this, the routed experts live in RAM

    def __bool__(self) -> bool:
        """Whether any layer is on a GPU."""
        return bool(self.shares)

    @property
    def gpu_layers(self) -> int:
        return sum(share.layers for share in self.shares)


ON_CPU = Placement(())


@dataclass(frozen=True)
class Usage:
    """Bytes that a back end holds in one memory. A GPU's driver takes its own on top."""

    weights: int = 0
    pages: int = 0
    slots: int = 0
    scratch: int = 0
    expert_cache: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.pages + self.slots + self.scratch + self.expert_cache
