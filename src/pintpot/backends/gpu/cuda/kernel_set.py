"""The Triton kernels as a `platform.KernelSet`."""

from pintpot.backends.gpu.commands import Buffer, KernelLaunch
from pintpot.backends.gpu.cuda import sizes
from pintpot.backends.gpu.cuda.launch import launch
from pintpot.backends.gpu.cuda.ops.recorder import TritonRecorder
from pintpot.backends.gpu.cuda.ops.recording import Recording
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.cuda.weights import TiledWeights
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.layout import MemoryLayout
from pintpot.backends.gpu.sizes import ring_length
from pintpot.backends.gpu.weights import MAX_EXPERTS
from pintpot.core.ops import Attention, DeltaNet, Experts, Norm
from pintpot.core.placement import Gpu
from pintpot.core.step import SHORT_SPAN
from pintpot.core.tensor import Tensor
from pintpot.core.trace import LayerPart


class TritonKernels:
    samples = True
    operand_stride = staticmethod(sizes.operand_stride)
    page_bytes = staticmethod(sizes.page_bytes)

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self.step_sizes: tuple[int, ...] = tiling.dequant_from + 8, 100, 32, 12, 8, 4, 2, 1

    @classmethod
    def for_gpu(cls, gpu: Gpu, coarse: bool = False, fused: bool = True) -> "TritonKernels":
        return cls(Tiling(gpu.multiprocessors, coarse, hopper=gpu.capability == 90, fused=fused))

    def unsupported(self, part: LayerPart) -> str | None:
        match part:
            case Attention(head_size=size) if size not in (32, 64, 128, 256, 512):
                return f"its heads are {size} wide"
            case Attention() if part.heads > 64 * part.kv_heads:
                return "over 64 query heads share a KV head"
            case Attention(query_norm=q, key_norm=k) if (q and q.epsilon) != (k and k.epsilon):
                return "its query and key norms differ"
            case Attention(key_norm=Norm(epsilon=k), value_norm=Norm(epsilon=v)) if k != v:
                return "its key and value norms differ"
            case DeltaNet(head_size=size) if size not in (32, 64, 128):
                return f"its heads are {size} wide"
            case DeltaNet() if len(part.convolution) > 8:
                return "its convolution has over 8 taps"
            case Experts() if part.router.shape[0] > MAX_EXPERTS:
                return f"it has over {MAX_EXPERTS:,} experts"
            case Experts() if part.used > 16:
                return "it uses over 16 experts for a token"
            case Tensor() if part.shape[-1] % 32:
                return f"{part.name} is not a multiple of 32 wide"
        return None

    def slot_bytes(self, layer: DeltaNet) -> int:
        size, channels = layer.head_size, int(layer.convolution.shape[1])
        head = size * size + SHORT_SPAN * (2 * size + 32)
        return 4 * (layer.value_heads * head + ring_length(layer) * channels)

    def weight_store(self) -> TiledWeights:
        return TiledWeights(self._tiling)

    def recorder(self, layout: MemoryLayout, shape: StepShape) -> TritonRecorder:
        return TritonRecorder(Recording(layout, shape, self._tiling))

    def read_weights(self, size: int) -> KernelLaunch:
        x, out, block = Buffer("weights", 0, "i32"), Buffer("scratch", 0, "i32"), 8192
        name, read = "operands.read_bandwidth", size - size % (4 * block)
        grid = (read // (4 * block),)
        return launch(name, grid, warps=8, weight_bytes=read, x=x, out=out, BLOCK=block)
