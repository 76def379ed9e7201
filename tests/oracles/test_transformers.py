"""Safetensors folders against transformers, on tiny models with random weights."""

import functools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from pintpot.cli import main
from pintpot.core.step import EMBEDDED
from pintpot.formats.quants import to_floats
from pintpot.loader import open_checkpoint
from tests.oracles import llama_cpp
from tests.oracles.drive import (
    DEVICES,
    LENGTH,
    log_probs,
    log_softmax,
    median_errors,
    random_tokens,
)
from tests.oracles.required import import_oracle
from tests.support.model_files.hf_folder import write_folder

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
QWEN3 = {**COMMON, "head_dim": 64, "intermediate_size": 160}
ROUTED = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
# The sequence is over four windows long, and its chunks are both shorter and longer than one.
GEMMA = {
    **COMMON,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 40,
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "intermediate_size": 160,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,  # so that it matters
}
GEMMA_EXPERTS = {
    **GEMMA,
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 96,
}
GPT_OSS = {**COMMON, "intermediate_size": 96, "num_local_experts": 12, "sliding_window": 40}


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
    if name == "qwen3":
        return t.Qwen3ForCausalLM(t.Qwen3Config(**QWEN3, tie_word_embeddings=True))
    if name == "qwen3moe":
        return t.Qwen3MoeForCausalLM(t.Qwen3MoeConfig(**QWEN3, **ROUTED, norm_topk_prob=True))
    if name == "qwen3next":
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
        return t.Qwen3NextForCausalLM(t.Qwen3NextConfig(**EXPERTS | {"rope_parameters": rope}))
    if name == "gemma4":
        return t.Gemma4ForCausalLM(t.Gemma4TextConfig(**GEMMA_EXPERTS))
    if name == "gemma4 dense":
        return t.Gemma4ForCausalLM(t.Gemma4TextConfig(**GEMMA))
    if name == "gemma4 multimodal":
        vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
        config = t.Gemma4Config(text_config=GEMMA_EXPERTS, vision_config=vision)
        return t.Gemma4ForConditionalGeneration(config)
    if name == "gpt-oss":
        return t.GptOssForCausalLM(t.GptOssConfig(**GPT_OSS))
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
    is_gemma = type(model).__name__.startswith("Gemma")
    for name, scale in model.named_buffers():
        if name.endswith("layer_scalar"):
            scale.uniform_(0.5, 0.9, generator=generator)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith(("q_norm.weight", "k_norm.weight")) and is_gemma:
            values = (1 + 0.2 * noise) * len(weight) ** -0.25  # nothing else scales its scores
        elif "norm" in name or name.endswith("scale"):
            values = weight.data + 0.2 * noise
        elif name.endswith("sinks"):
            values = noise + 3
        elif name.endswith("gate_up_proj_bias"):
            values = 3 * noise  # so that some are clamped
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
@pytest.mark.parametrize(
    "name",
    [
        *("moe", "dense", "llama", "smollm3", "granite", "qwen3", "qwen3moe", "qwen3next"),
        *("gemma4", "gemma4 dense", "gpt-oss"),
    ],
)
def test_logits_match(saved, name, device):
    check_text(*saved(name), device)


def test_granite_matches_under_the_names_of_transformers_5(saved):
    check_text(*saved("granite", save_original_format=False), "cpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["multimodal", "gemma4 multimodal"])
def test_logits_match_on_bf16_shards_laid_out_as_published(saved, name, device):
    options = {"max_shard_size": "500KB", "save_original_format": False}
    check_text(*saved(name, "bfloat16", **options), device)


def test_published_gpt_oss_mxfp4_experts_are_the_weights_that_transformers_unpacks(saved, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, rng = saved("gpt-oss")[1].path, np.random.default_rng(0)
    tensors = load_file(folder / "model.safetensors")
    unpacked = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = rng.integers(256, size=(experts, rows, columns // 32, 16), dtype=np.uint8)
        scales = rng.integers(121, 123, blocks.shape[:-1], dtype=np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        unpacked[name] = floats.float().contiguous().numpy()
    config = json.loads((folder / "config.json").read_text())
    expected = open_checkpoint(write_folder(tmp_path / "floats", config, unpacked)).tensors
    config["quantization_config"] = {"quant_method": "mxfp4"}
    found = open_checkpoint(write_folder(tmp_path / "packed", config, tensors)).tensors
    assert found["blk.0.ffn_up_exps.weight"].type == "MXFP4"
    for name, tensor in expected.items():
        np.testing.assert_array_equal(to_floats(found[name]), to_floats(tensor))


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3", "qwen3moe", "qwen3next", "gemma4", "gpt-oss"])
def test_a_converted_folder_is_the_same_model_here_and_in_llama_cpp(saved, standin, tmp_path, name):
    model, checkpoint = saved(name)
    folder, path = shutil.copytree(checkpoint.path, tmp_path / "model"), tmp_path / "a.gguf"
    vocabulary = open_checkpoint(standin()).vocabulary
    ids = {text: index for index, text in enumerate(vocabulary.tokens[: COMMON["vocab_size"]])}
    spec = {"model": {"vocab": ids, "merges": vocabulary.merges}}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    assert main(["quantize", str(folder), str(path), "F32"]) == 0
    check_text(model, open_checkpoint(path), "cpu")

    tokens = random_tokens()
    theirs = llama_cpp.log_probs(path, tokens, len(ids), 5, *llama_cpp.EXACT)
    errors = median_errors(log_probs(checkpoint, "cpu", tokens), theirs)
    print(errors)
    # llama.cpp rounds the ends of gpt-oss's YaRN ramp, which its makers do not.
    assert max(errors.values()) <= (0.01 if name == "gpt-oss" else TOLERANCE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_a_window_that_is_one_token_too_long_is_caught(saved, name, device):
    model, checkpoint = saved(name)
    with pytest.raises(AssertionError, match="too far off"):
        check_text(model, checkpoint.with_hyperparameters({"attention.sliding_window": 41}), device)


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
