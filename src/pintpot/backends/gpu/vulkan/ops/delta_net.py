"""Records DeltaNet. It goes token by token: on these GPUs, chunks win only in very long steps."""

import numpy as np

from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.sizes import ring_length
from pintpot.backends.gpu.vulkan.ops.recording import HEAD_NORMED, Recording, Source
from pintpot.core.ops import DeltaNet
from pintpot.core.step import SHORT_SPAN

SLICE = 32
"""Values of a head that one workgroup holds the state of."""

PASS_TOKENS = 1024
"""Of a span, in one dispatch."""


def slot_bytes(layer: DeltaNet) -> int:
    """See `delta_net.comp`."""
    size, channels = layer.head_size, int(layer.convolution.shape[1])
    each = SLICE * size + SHORT_SPAN * (size + SLICE + 4)
    return 4 * (layer.value_heads * size // SLICE * each + ring_length(layer) * channels)


def delta_net(
    rec: Recording, qkv: View, gate: View, alpha: View, beta: View, layer: DeltaNet
) -> Source:
    heads, size, shape = layer.value_heads, layer.head_size, rec.shape
    assert qkv.stride == alpha.stride == beta.stride
    numbers = layer.convolution, layer.decay_rate, layer.decay_bias, layer.key_head_of
    constants = rec.weights.constant(
        layer,
        "fp32",
        sum(part.size for part in numbers),
        lambda: np.concatenate(numbers, axis=None).astype(np.float32),
    )
    out, state_bytes = rec.floats(rec.tokens, heads * size, heads * size), 4 * heads * size * size
    passes = range(0, shape.rows - SHORT_SPAN, PASS_TOKENS) if shape.long_spans else ()
    for first, end in [*((first, first + PASS_TOKENS) for first in passes), (0, 0)]:
        spans = shape.long_spans if end else shape.spans
        rec.launch(
            "delta_net",
            (heads * size // SLICE, spans),
            label="delta_net long" if end else "delta_net",
            other_bytes=2 * spans * state_bytes,
            flops=4 * state_bytes * min(shape.rows, spans * (end - first or SHORT_SPAN)),
            qkv=qkv.buffer,
            alphas=alpha.buffer,
            betas=beta.buffer,
            stride=qkv.stride,
            spans=rec.long_spans if end else rec.spans,
            records=rec.row_records,
            results=out.buffer,
            first_token=first,
            end_token=end,
            slots=rec.layout.state[layer],
            slot_bytes=rec.layout.slot_bytes,
            layer=constants,
            KEY_HEADS=layer.key_heads,
            VALUE_HEADS=heads,
            HEAD_SIZE=size,
            TAPS=len(layer.convolution),
            EPSILON=layer.norm.epsilon,
        )
    return Source(out, HEAD_NORMED, gate, layer.norm)
