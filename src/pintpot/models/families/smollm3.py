"""SmolLM3: Llama, but every fourth layer has no rotary embedding."""

from dataclasses import replace
from typing import Any

from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.models.decoder import Decoder
from pintpot.models.families import llama
from pintpot.models.family import Family
from pintpot.models.layers import load_dense
from pintpot.models.weights import Weights

NO_ROPE_INTERVAL = 4  # GGUF has no key for it


def _load(weights: Weights) -> Decoder:
    rope = llama.load_rope(weights)
    no_rope = replace(rope, frequencies=rope.frequencies[:0], axes=rope.axes[:0])
    layers = [
        llama.load_layer(weights, i, rope if _has_rope(i) else no_rope, load_dense(weights, i))
        for i in range(weights.size("block_count"))
    ]
    return Decoder(weights, layers)


def _has_rope(layer: int) -> bool:
    return (layer + 1) % NO_ROPE_INTERVAL != 0


def _hyperparameters(config: HfConfig) -> dict[str, Any]:
    listed = config.per_layer("no_rope_layers")  # despite its name, 1 means that it has rope
    usual = config.size("no_rope_layer_interval", NO_ROPE_INTERVAL) == NO_ROPE_INTERVAL
    if not (all(flag == _has_rope(i) for i, flag in enumerate(listed)) if listed else usual):
        raise config.unsupported("rope in other layers than SmolLM3-3B has it")
    if config.values.get("use_sliding_window"):
        raise config.unsupported("a sliding window")
    return llama.hyperparameters(config)


SMOLLM3 = Family(
    "smollm3",
    "smollm3",
    _load,
    HfLayout(_hyperparameters, llama.LAYER_ROLES),
    llama.adjacent_pairs,
    pre_tokenizers={"smaug-bpe": "llama-bpe"},
    sampling={"temperature": 0.6, "top_p": 0.95},  # from its model card
)
