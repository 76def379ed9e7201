"""The `platform.SamplingRecorder` of the Triton kernels."""

from collections.abc import Sequence

from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.cuda.ops import attention, delta_net, matmul, mtp, sampling
from pintpot.backends.gpu.cuda.ops.experts import add_experts
from pintpot.backends.gpu.cuda.ops.recording import COUNTERS, MatmulInput, Recording
from pintpot.backends.gpu.cuda.sizes import operand_stride
from pintpot.backends.gpu.executor.recording import StreamRecorder, View
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.core.ops import Attention, DeltaNet, Experts, Fusion, Glu, Norm
from pintpot.core.tensor import Tensor


class TritonRecorder(StreamRecorder):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._rec = recording

    def receive(self, source: Buffer, width: int) -> View:
        rec, x = self._rec, super().receive(source, width)
        rec.commands.append(Copy(rec.counters, rec.layout.indices("zeros", COUNTERS), 4 * COUNTERS))
        return x

    def send(self, x: View, target: Buffer) -> None:
        if size := 4 * x.rows.size * (x.stride or operand_stride(x.width)):
            self.commands.append(Copy(target, x.buffer, size))

    def sample(self, logits: View, selections: Buffer, results: Buffer) -> Buffer:
        sampling.sample(self._rec, logits, selections, results)
        return logits.buffer

    def embed_guesses(
        self, x: View, results: Buffer, table: Buffer, type_name: str, scale: float
    ) -> None:
        sampling.embed_guesses(self._rec, x, results, table, type_name, scale)

    def send_likeliest(self, logits: View, target: Buffer) -> None:
        sampling.send_likeliest(self._rec, logits, target)

    def norm(self, x: View, norm: Norm) -> View:
        rec, rows = self._rec, x.rows
        self._check(x, floats=True)
        out, groups = rec.operand(rows, x.width), power_of_two(x.width // 32)
        batch = rec.tiling.batch(1, rows.size, 128)
        rec.part(
            "operands.norm",
            cdiv(rows.size, batch),
            small=rows.short,
            warps=min(max(groups // 8, 1), 16),
            x=x.buffer,
            weight=rec.weights.floats(norm, norm.weight),
            out=out.buffer,
            rows=rows.size,
            epsilon=norm.epsilon,
            WIDTH=x.width,
            ROWS=batch,
            GROUPS=groups,
            SHORT=rows.short,
        )
        return out

    def project(self, x: View, *matrices: Tensor) -> Sequence[View]:
        self._check(x, floats=False)
        return matmul.project(self._rec, MatmulInput(self._rec, x), matrices)

    def add_projection(self, total: View, x: View, matrix: Tensor) -> None:
        self._check(x, floats=False)
        matmul.multiply(self._rec, MatmulInput(self._rec, x), [matrix], total, add=True)
        self._rec.end_block(total)

    def zeros(self, like: View) -> View:
        out, size = self._rec.floats(like.rows, like.width, like.width), like.rows.size * like.width
        self._rec.elementwise("rows.clear", like.rows, like.width, out=out.buffer, size=size)
        return out

    def add_norm(self, total: View, x: View, norm: Norm, scale: float = 1) -> None:
        rec, rows = self._rec, x.rows
        self._check(x, floats=True)
        batch = rec.tiling.batch(1, rows.size, 128)
        rec.part(
            "rows.add_norm",
            cdiv(rows.size, batch),
            small=rows.short,
            warps=8,
            total=total.buffer,
            x=x.buffer,
            weight=rec.weights.floats(norm, norm.weight),
            rows=rows.size,
            stride=x.stride,
            epsilon=norm.epsilon,
            scale=float(scale),
            WIDTH=x.width,
            ROWS=batch,
        )
        rec.end_block(total)

    def soft_cap(self, logits: View, cap: float) -> None:
        rows, stride = logits.rows, logits.stride
        arguments = {"x": logits.buffer, "size": rows.size * stride, "cap": float(cap)}
        self._rec.elementwise("rows.soft_cap", rows, stride, **arguments)

    def glu(self, gate: View, up: View, glu: Glu) -> View:
        self._check(gate, up, floats=True)
        return matmul.glu(self._rec, gate, up, glu)

    def attend(self, queries: View, keys: View, values: View, layer: Attention) -> View:
        self._check(queries, keys, values, floats=True)
        return attention.attend(self._rec, queries, keys, values, layer)

    def delta_net(self, qkv: View, gate: View, alpha: View, beta: View, layer: DeltaNet) -> View:
        self._check(qkv, gate, alpha, beta, floats=True)
        return delta_net.delta_net(self._rec, qkv, gate, alpha, beta, layer)

    def add_experts(
        self, total: View, x: View, experts: Experts, router_input: View | None = None
    ) -> None:
        self._check(x, floats=False)
        add_experts(self._rec, total, x, experts, router_input)
        self._rec.end_block(total)

    def previous_hidden(self, x: View, norm: Norm) -> View:
        self._check(x, floats=True)
        return mtp.previous_hidden(self._rec, x, norm)

    def fuse(self, first: View, second: View, fusion: Fusion) -> View:
        self._check(first, second, floats=True)
        (x,) = self.project(mtp.join(self._rec, first, second, fusion), fusion.matrix)
        if self._rec.shape.drafts:
            self._rec.keep(x)
        return x

    def store(self, keys: View, values: View, layer: Attention) -> None:
        self._check(keys, values, floats=True)
        attention.store(self._rec, keys, values, layer)
        self._rec.end_block()

    def gather(self, x: View, out: View) -> None:
        rec = self._rec
        rows, buffers = rec.outputs.size, {"x": x.buffer, "picks": rec.picks, "out": out.buffer}
        rec.elementwise(
            "rows.gather_rows", rec.outputs, x.width, rows=rows, WIDTH=x.width, **buffers
        )
        rec.end_launch()  # or what follows would be compiled both with it and without

    def _check(self, *values: View, floats: bool) -> None:
        """The kernels take only what our models' passes give them."""
        for value in values:
            assert value.stride == values[0].stride and bool(value.stride) == floats
            assert self._rec.is_alive(value)
