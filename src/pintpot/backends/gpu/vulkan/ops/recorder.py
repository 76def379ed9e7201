"""The shaders' `SamplingRecorder`. A norm or an activation waits for whatever reads it."""

from collections.abc import Sequence

from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.executor.recording import RowCount, StreamRecorder, View
from pintpot.backends.gpu.sizes import cdiv
from pintpot.backends.gpu.vulkan.launch import THREADS
from pintpot.backends.gpu.vulkan.ops import attention, matmul, sampling
from pintpot.backends.gpu.vulkan.ops.delta_net import delta_net
from pintpot.backends.gpu.vulkan.ops.experts import add_experts
from pintpot.backends.gpu.vulkan.ops.recording import GATED, NORMED, Recording, Source
from pintpot.core.ops import Attention, DeltaNet, Experts, Fusion, Glu, Norm
from pintpot.core.step import SHORT_SPAN
from pintpot.core.tensor import Tensor

Rows = View | Source


class ShaderRecorder(StreamRecorder):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._rec = recording

    def send(self, x: Rows, target: Buffer) -> None:
        x = self._stored(x)
        if size := 4 * x.rows.size * x.stride:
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

    def gather(self, x: View, out: View) -> None:
        buffers = {"x": x.buffer, "picks": self._rec.picks, "results": out.buffer}
        self._rec.launch("gather_rows", (out.rows.size,), width=x.width, **buffers)

    def rounds_alike(self, rows: RowCount, outputs: RowCount) -> bool:
        return rows.size == outputs.size

    def norm(self, x: Rows, norm: Norm) -> Source:
        return Source(self._stored(x), NORMED, norm=norm)

    def glu(self, gate: Rows, up: Rows, glu: Glu) -> Source:
        return Source(self._stored(gate), GATED, self._stored(up), glu=glu)

    def project(self, x: Rows, *matrices: Tensor) -> Sequence[View]:
        return matmul.project(self._rec, self._source(x), matrices)

    def add_projection(self, total: View, x: Rows, matrix: Tensor) -> None:
        source = self._source(x)
        assert source.x.buffer != total.buffer or not total.rows.size
        matmul.multiply(self._rec, source, [matrix], total, add=True)
        self._rec.end_block(total)

    def zeros(self, like: View) -> View:
        total = self._rec.floats(like.rows, like.width, like.width)
        self.soft_cap(total, 0)
        return total

    def soft_cap(self, logits: View, cap: float) -> None:
        size = logits.rows.size * logits.stride
        self._rec.launch(
            "soft_cap", (cdiv(size, 4 * THREADS),), x=logits.buffer, size=size, cap=cap
        )

    def add_norm(self, total: View, x: Rows, norm: Norm, scale: float = 1) -> None:
        rec, source = self._rec, self.norm(x, norm)
        rec.launch(
            "add_norm",
            (total.rows.size,),
            total=total.buffer,
            x=source.x.buffer,
            stride=source.x.stride,
            width=total.width,
            scale=scale,
            gains=rec.gains(source),
            EPSILON=norm.epsilon,
        )
        rec.end_block(total)

    def attend(self, queries: Rows, keys: Rows, values: Rows, layer: Attention) -> View:
        stored = self._stored
        return attention.attend(self._rec, stored(queries), stored(keys), stored(values), layer)

    def store(self, keys: Rows, values: Rows, layer: Attention) -> None:
        attention.store(self._rec, self._stored(keys), self._stored(values), layer)
        self._rec.end_block()

    def delta_net(self, qkv: View, gate: View, alpha: View, beta: View, layer: DeltaNet) -> Source:
        return delta_net(self._rec, qkv, gate, alpha, beta, layer)

    def add_experts(
        self, total: View, x: Rows, experts: Experts, router_input: Rows | None = None
    ) -> None:
        source = self._source(x)
        assert source.other is None
        add_experts(self._rec, total, source, experts, router_input and self._source(router_input))
        self._rec.end_block(total)

    def previous_hidden(self, x: View, norm: Norm) -> View:
        rec, shape = self._rec, self._rec.shape
        assert rec.layout.mtp
        states, out = self._stored(self.norm(x, norm)), rec.floats(x.rows, x.width, x.width)
        longest = shape.rows if shape.long_spans else min(shape.longest_short, shape.rows)
        for keeps, tokens in enumerate((longest, min(longest, SHORT_SPAN + 1))):
            rec.launch(
                "previous_hidden",
                (tokens, shape.spans),
                states=states.buffer,
                width=x.width,
                spans=rec.spans,
                records=rec.row_records,
                results=out.buffer,
                rings=rec.layout.mtp.rings,
                ring_length=rec.layout.mtp.length,
                slot_bytes=rec.layout.slot_bytes,
                keeps=keeps,
            )
        return out

    def fuse(self, first: View, second: View, fusion: Fusion) -> View:
        rec = self._rec
        both = rec.floats(first.rows, 2 * first.width, 2 * first.width)
        later = both._replace(buffer=both.buffer.at(first.width))
        matmul.prepare(rec, self.norm(first, fusion.first_norm), out=both)
        matmul.prepare(rec, self.norm(second, fusion.second_norm), out=later)
        (x,) = self.project(both, fusion.matrix)
        return rec.keep(x) if rec.shape.drafts else x

    def _source(self, x: Rows) -> Source:
        source = x if isinstance(x, Source) else Source(x)
        assert self._rec.is_alive(source.x)
        return source

    def _stored(self, x: Rows) -> View:
        source = self._source(x)
        if isinstance(x, View):
            return x
        out = self._rec.floats(source.x.rows, source.x.width, source.x.width)
        matmul.prepare(self._rec, source, out=out)
        return out
