"""One complete answer to "what goes where, and how large"."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pintpot.core.placement import ON_CPU, Gpu, Placement, Share
from pintpot.core.step import SHORT_SPAN, Capacity, pages_for

Route = Literal["gpus", "experts", "layers", "cpu"]
"""What stays in RAM: only the embedding (gpus), routed experts, whole layers, or all (cpu)."""


class Layout(NamedTuple):
    ctx_size: int
    codecs: tuple[str, str]  # for keys, and for values
    ubatch_size: int
    parallel: int
    snapshots: int = 0  # slots beyond one for each request
    spare_pages: int = 0
    gpu_layers: tuple[
        int, ...
    ] = ()  # how many layers each of the machine's GPUs holds; () on the CPU
    cpu_moe: int = 0  # routed experts live in RAM in the layers numbered below this
    expert_caches: tuple[int, ...] = ()  # bytes on each GPU, or () for none
    encoder_on_gpu: bool = False
    outputs: int = 0  # rows of logits in a step, if more than decoding needs
    lends_pages: bool = False  # the expert caches also use the KV cache's free pages

    @property
    def capacity(self) -> Capacity:
        short_tokens = self.parallel * SHORT_SPAN
        return Capacity(
            # A full request's last page is part empty, and so is the copy that the cache keeps.
            pages=pages_for(self.ctx_size) + 2 + self.spare_pages,
            slots=self.parallel + self.snapshots,
            step_tokens=self.ubatch_size + short_tokens,
            step_spans=self.parallel,
            step_outputs=max(short_tokens, min(self.outputs, self.ubatch_size)),
            key_codec=self.codecs[0],
            value_codec=self.codecs[1],
        )

    @property
    def full_contexts(self) -> int:
        """How many requests can each fill the context at once."""
        return 1 + self.spare_pages // (pages_for(self.ctx_size) + 2)

    def placement(self, gpus: Sequence[Gpu]) -> Placement:
        if not self.gpu_layers:
            return ON_CPU
        caches = self.expert_caches or (0,) * len(gpus)
        parts = zip(gpus, self.gpu_layers, caches, strict=True)
        shares = (Share(*each, self.lends_pages) for each in parts)
        return Placement(tuple(share for share in shares if share.layers), self.cpu_moe)

    def route(self, depth: int) -> Route:
        if not self.gpu_layers:
            return "cpu"
        return "layers" if sum(self.gpu_layers) < depth else "experts" if self.cpu_moe else "gpus"

    def layer_ranges(self, depth: int) -> Iterator[tuple[int, int, int]]:
        """For each GPU in use: its position, its first layer, and the one after its last."""
        start = depth - sum(self.gpu_layers)
        for position, layers in enumerate(self.gpu_layers):
            if layers:
                yield position, start, start + layers
                start += layers
