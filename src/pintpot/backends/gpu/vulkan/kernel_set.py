"""The shaders as a `platform.KernelSet`."""

from dataclasses import dataclass

from pintpot.backends.gpu.commands import Buffer, KernelLaunch
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.vulkan.launch import launch
from pintpot.backends.gpu.vulkan.ops import attention, delta_net
from pintpot.backends.gpu.vulkan.ops.recorder import ShaderRecorder
from pintpot.backends.gpu.vulkan.ops.recording import Recording
from pintpot.backends.gpu.vulkan.weights import TYPES, ShaderWeights
from pintpot.backends.gpu.weights import MAX_EXPERTS
from pintpot.core.ops import Attention, DeltaNet, Experts
from pintpot.core.placement import Gpu
from pintpot.core.step import Capacity
from pintpot.core.tensor import Tensor
from pintpot.core.trace import LayerPart

_READ_BYTES = 32768  # by each workgroup of `read_bandwidth.comp`


@dataclass
class ShaderKernels:
    gpu: Gpu
    plain: bool = False
    samples: bool = True
    step_sizes: tuple[int, ...] = 520, 100, 40, 8, 4, 2, 1

    def unsupported(self, part: LayerPart) -> str | None:
        match part:
            case Attention(head_size=size) if size not in (32, 64, 128, 256, 512):
                return f"its heads are {size} wide"
            case Attention(query_norm=q, key_norm=k, value_norm=v) if (
                bool(q) != bool(k) or len({norm.epsilon for norm in (q, k, v) if norm}) > 1
            ):
                return "its query and key norms differ"
            case DeltaNet(head_size=size) if size not in (32, 64, 128):
                return f"its heads are {size} wide"
            case DeltaNet() if len(part.convolution) > 8:
                return "its convolution has over 8 taps"
            case Experts() if part.router.shape[0] > MAX_EXPERTS:
                return f"it has over {MAX_EXPERTS:,} experts"
            case Experts() if part.used > 32:
                return "it uses over 32 experts for a token"
            case Experts(shared=shared) if shared and shared.block.down.bias is not None:
                return "its shared expert has a bias"
            case Tensor() if part.shape[-1] % 32:
                return f"{part.name} is not a multiple of 32 wide"
            case Tensor() if part.type not in TYPES:
                return f"{part.name} has the type {part.type}"
        return None

    def page_bytes(self, layer: Attention, capacity: Capacity) -> int:
        return attention.page_bytes(layer, capacity)

    def slot_bytes(self, layer: DeltaNet) -> int:
        return delta_net.slot_bytes(layer)

    def operand_stride(self, width: int) -> int:
        return width

    def weight_store(self) -> ShaderWeights:
        return ShaderWeights()

    def recorder(self, layout: MemoryLayout, shape: StepShape) -> ShaderRecorder:
        return ShaderRecorder(Recording(layout, shape, self.gpu.multiprocessors, self.plain))

    def read_weights(self, size: int) -> KernelLaunch:
        count, buffers = size // _READ_BYTES, {"x": Buffer("weights", 0, "u8")}
        buffers["results"] = Buffer("scratch", 0, "i32")
        return launch("read_bandwidth", (count,), weight_bytes=count * _READ_BYTES, **buffers)  # type: ignore[arg-type]
