"""`ops.Ops` that compute nothing: each call appends commands to a recording."""

from collections.abc import Callable, Sequence

from pintpot.backends.gpu.cuda.record import mixers, mtp, products
from pintpot.backends.gpu.cuda.record.experts import add_experts
from pintpot.backends.gpu.cuda.record.recording import Recording, Value
from pintpot.backends.gpu.executor.commands import Buffer, Copy
from pintpot.backends.gpu.executor.sizes import blocks_of, power_of_two
from pintpot.core.ops import Attention, DeltaNet, Experts, Fusion, Norm
from pintpot.core.tensor import Tensor


class CudaRecorder:
    def __init__(self, recording: Recording) -> None:
        self._to = recording
        self._streams: set[Buffer] = set()
        self._stream_end = 0

    def receive(self, inbox: Buffer, width: int) -> Value:
        """The tables and the residual stream, which lie end to end, in one copy."""
        to = self._to
        x = self._keep(to.floats(to.tokens, width, width))
        to.commands.append(Copy(to.tables, inbox, x.buffer.offset + 4 * to.tokens.size * width))
        if offload := to.has.offload:
            size = 4 * len(offload.layers) * offload.experts
            to.commands.append(Copy(offload.places, offload.host_places, size))
        return x

    def embed(self, table: Tensor, scale: float = 1) -> Value:
        """Only for an MTP layer. The table stays in RAM, so the host has looked the rows up."""
        to, width = self._to, table.shape[1]
        assert to.has.carry and scale == 1
        x = to.floats(to.tokens, width, width)
        to.commands.append(Copy(x.buffer, to.has.carry.embedded, 4 * to.tokens.size * width))
        return x

    def norm(self, x: Value, norm: Norm) -> Value:
        to, rows = self._to, x.rows
        self._check(x, floats=True)
        out, groups = to.operand(rows, x.width), power_of_two(x.width // 32)
        batch = to.tiling.batch(1, rows.size, 128)
        to.launch(
            "operands.norm",
            (blocks_of(rows.size, batch),),
            warps=min(max(groups // 8, 1), 16),
            x=x.buffer,
            weight=to.store.floats(norm, norm.weight),
            out=out.buffer,
            rows=rows.size,
            epsilon=norm.epsilon,
            WIDTH=x.width,
            ROWS=batch,
            GROUPS=groups,
            SHORT=rows.short,
        )
        return out

    def project(self, x: Value, *matrices: Tensor) -> Sequence[Value]:
        self._check(x, floats=False)
        return products.project(self._to, x, matrices)

    def add_projection(self, total: Value, x: Value, matrix: Tensor) -> None:
        self._check(x, floats=False)
        products.multiply(self._to, x, [matrix], total, add=True)
        self._end_block()

    def swiglu(self, gate: Value, up: Value) -> Value:
        self._check(gate, up, floats=True)
        return products.swiglu(self._to, gate, up)

    def attend(self, queries: Value, keys: Value, values: Value, layer: Attention) -> Value:
        self._check(queries, keys, values, floats=True)
        return mixers.attend(self._to, queries, keys, values, layer)

    def delta_net(
        self, qkv: Value, gate: Value, alpha: Value, beta: Value, layer: DeltaNet
    ) -> Value:
        self._check(qkv, gate, alpha, beta, floats=True)
        return mixers.delta_net(self._to, qkv, gate, alpha, beta, layer)

    def add_experts(self, total: Value, x: Value, experts: Experts) -> None:
        self._check(x, floats=False)
        add_experts(self._to, total, x, experts)
        self._end_block()

    def outputs(self, x: Value) -> Value:
        to = self._to
        if x.rows.short and to.outputs.size == x.rows.size:
            return x._replace(rows=to.outputs)
        return self._pick(x, self._keep(to.floats(to.outputs, x.width, x.width)))

    def outputs_after(self, x: Value, block: Callable[[Value], None]) -> Value:
        """Fewer rows take other kernels, which round otherwise.

        Experts in RAM have one turn in a step, and their rounding goes by the cache anyway.
        """
        to = self._to
        alike = to.outputs.size == x.rows.size
        if alike and x.rows.short:
            block(x)
            return self.outputs(x)
        outputs = self._keep(to.floats(to.outputs, x.width, x.width))
        if alike or (to.has.offload and to.has.offload.drafts):
            block(x)
            return self._pick(x, outputs)
        block(self._pick(x, outputs))
        block(x)
        return outputs

    def carry(self, x: Value, norm: Norm) -> Value:
        self._check(x, floats=True)
        return mtp.carry(self._to, x, norm)

    def fuse(self, first: Value, second: Value, fusion: Fusion) -> Value:
        self._check(first, second, floats=True)
        (x,) = self.project(mtp.join(self._to, first, second, fusion), fusion.matrix)
        if self._to.shape.drafts:
            self._keep(x)
        return x

    def store(self, keys: Value, values: Value, layer: Attention) -> None:
        self._check(keys, values, floats=True)
        mixers.store(self._to, keys, values, layer)
        self._end_block()

    def _pick(self, x: Value, out: Value) -> Value:
        to = self._to
        size = to.outputs.size * x.width
        batch = to.tiling.batch(1024, size, 1 << 18)
        to.launch(
            "operands.pick_rows",
            (blocks_of(size, batch),),
            x=x.buffer,
            picks=to.picks,
            out=out.buffer,
            rows=to.outputs.size,
            WIDTH=x.width,
            BLOCK=batch,
        )
        return out

    def _keep(self, stream: Value) -> Value:
        self._streams.add(stream.buffer)
        self._stream_end = self._to.scratch.used
        return stream

    def _end_block(self) -> None:
        self._to.scratch.used = self._stream_end
        self._to.block += 1

    def _check(self, *values: Value, floats: bool) -> None:
        """The kernels take only what our models' passes give them."""
        for value in values:
            assert value.stride == values[0].stride and bool(value.stride) == floats
            assert value.block == self._to.block or value.buffer in self._streams
