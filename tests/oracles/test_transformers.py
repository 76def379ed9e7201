"""Safetensors folders against transformers, on tiny models with random weights."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from pintpot.core.step import EMBEDDED
from pintpot.loader import open_checkpoint
from tests.oracles.drive import (
    DEVICES,
    LENGTH,
    log_probs,
    log_softmax,
    median_errors,
    random_tokens,
)
from tests.oracles.required import import_oracle

torch = import_oracle("torch")
transformers = import_oracle("transformers")

# Both sides use the same weights in float32. Only our float16 keys and values differ, by 2^-11
# of each, on logits that spread over a few units.
TOLERANCE = 0.003

COMMON = {
    "vocab_size": 768,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
HYBRID = {
    **COMMON,
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    # Three value heads to a key head: with two, a reversed head order would go unseen.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
EXPERTS = {
    **HYBRID,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
GRANITE = {
    **COMMON,
    "intermediate_size": 64,
    "num_local_experts": 12,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 0.7,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.3,
    "logits_scaling": 1.5,
    "rms_norm_eps": 1e-2,  # so that it matters
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def build(name: str):
    t = transformers
    if name == "moe":
        return t.Qwen3_5MoeForCausalLM(t.Qwen3_5MoeTextConfig(**EXPERTS))
    if name == "multimodal":
        vision = {**VISION, "out_hidden_size": COMMON["hidden_size"]}
        config = t.Qwen3_5MoeConfig(text_config=EXPERTS, vision_config=vision)
        return t.Qwen3_5MoeForConditionalGeneration(config)
    if name == "dense":
        return t.Qwen3_5ForCausalLM(t.Qwen3_5TextConfig(**HYBRID, intermediate_size=160))
    if name == "granite":
        return t.GraniteMoeForCausalLM(t.GraniteMoeConfig(**GRANITE))
    if name == "smollm3":
        ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
        return t.SmolLM3ForCausalLM(t.SmolLM3Config(**COMMON, **ids, intermediate_size=160))
    config = t.LlamaConfig(**COMMON, intermediate_size=160, tie_word_embeddings=True)
    return t.LlamaForCausalLM(config)


def randomise(model, dtype) -> None:
    """transformers starts norms at their identity and matrices so small that errors would hide."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name:
            values = weight.data + 0.2 * noise
        elif name.endswith(("A_log", "dt_bias")):
            values = noise - 1.5
        else:
            gain = 3 if name.endswith(("lm_head.weight", "embed_tokens.weight")) else 1
            values = gain * noise / weight.shape[-1] ** 0.5
        weight.data = values.to(dtype)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name: str, dtype: str = "float32", **options):
        model, folder = build(name).eval(), tmp_path_factory.mktemp(name)
        randomise(model, getattr(torch, dtype))
        model.save_pretrained(folder, **options)
        return model.float(), open_checkpoint(folder)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on models this small, more only wait for each other
    yield save
    torch.set_num_threads(threads)


def truth(model, **inputs) -> np.ndarray:
    with torch.no_grad():
        return log_softmax(model(**inputs, use_cache=False).logits[0].numpy())


def check(found: np.ndarray, expected: np.ndarray) -> None:
    errors = median_errors(found, expected)
    print(", ".join(f"{phase} {error:.5f}" for phase, error in errors.items()))
    assert max(errors.values()) <= TOLERANCE, "too far off"
    # A median would forgive a fault that strikes only at the edges of chunks and pages.
    outliers = np.abs(found - expected).max(-1) > 0.1
    assert outliers.sum() <= 3, f"too far off at positions {np.flatnonzero(outliers)}"


def check_text(model, checkpoint, device: str) -> None:
    tokens = random_tokens()
    expected = truth(model, input_ids=torch.tensor(tokens[None]).long())
    check(log_probs(checkpoint, device, tokens), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["moe", "dense", "llama", "smollm3", "granite"])
def test_logits_match(saved, name, device):
    check_text(*saved(name), device)


def test_granite_matches_under_the_names_of_transformers_5(saved):
    check_text(*saved("granite", save_original_format=False), "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_logits_match_on_bf16_shards_laid_out_as_published(saved, device):
    options = {"max_shard_size": "500KB", "save_original_format": False}
    check_text(*saved("multimodal", "bfloat16", **options), device)


@pytest.mark.parametrize("device", DEVICES)
def test_logits_match_with_an_image_in_the_prompt(saved, device):
    """Embeddings in place of ids, three-axis positions, then positions behind the cache index."""
    model, checkpoint = saved("moe")
    tokens, before, (rows, columns) = random_tokens(), 30, (8, 9)
    image = slice(before, before + rows * columns)
    positions = np.repeat(np.arange(LENGTH, dtype=np.int32)[:, None], 3, axis=1)
    positions[image] = before + np.indices((1, rows, columns)).reshape(3, -1).T
    positions[image.stop :] -= rows * columns - max(rows, columns)
    embeddings = model.get_input_embeddings().weight.detach().numpy()[tokens]
    embeddings[image] = np.random.default_rng(3).normal(0, 0.3, embeddings[image].shape)
    tokens[image] = EMBEDDED

    expected = truth(
        model,
        inputs_embeds=torch.tensor(embeddings[None]),
        position_ids=torch.tensor(positions.T[:, None]).long(),
    )
    found = log_probs(checkpoint, device, tokens, positions=positions, embeddings=embeddings)
    check(found, expected)
    swapped = np.ascontiguousarray(positions[:, [0, 2, 1]])
    found = log_probs(checkpoint, device, tokens, positions=swapped, embeddings=embeddings)
    with pytest.raises(AssertionError, match="too far off"):
        check(found, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["moe", "llama", "granite"])
def test_the_wrong_order_of_value_heads_or_rotary_rows_is_caught(saved, name, device):
    model, checkpoint = saved(name)
    with pytest.raises(AssertionError, match="too far off"):
        check_text(model, replace(checkpoint, row_order="gguf"), device)
