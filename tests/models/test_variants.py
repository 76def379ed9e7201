"""The forms that the families' files take, and those that are refused."""

import numpy as np
import pytest

from pintpot.errors import ModelError
from pintpot.loader import load_model, open_checkpoint, open_headers
from pintpot.models.families import family_of
from tests.loader.test_local import run
from tests.support.model_files.gguf_edit import rewrite
from tests.support.model_files.hf_folder import LLAMA, write_folder
from tools.standin import TEMPLATE


def test_qwen38_is_told_by_its_template_and_thinks_with_no_penalty(standin):
    def sampling(template, mode):
        checkpoint = open_headers(standin("tiny-dense", "q8_0", sparse=True, template=template))
        found = family_of(checkpoint).recommended_sampling({}, mode)
        return found["temperature"], found["top_p"], found.get("presence_penalty", 0)

    newer = "{% set effort = reasoning_effort or 'xhigh' %}" + TEMPLATE
    assert sampling(TEMPLATE, "thinking") == (1, 0.95, 1.5)
    assert sampling(newer, "thinking") == sampling(newer, "thinking_with_tools") == (1, 0.95, 0)
    assert sampling(newer, "answering") == (0.7, 0.8, 1.5)


def test_an_older_qwen3next_file_has_its_inputs_interleaved(standin, tmp_path):
    def interleave(stored):
        for layer in range(3):
            (qkv, kind), (gates, _) = (
                stored.pop(f"blk.{layer}.attn_{name}.weight") for name in ("qkv", "gate")
            )
            parts = [
                part.reshape(2, -1, qkv.shape[1]) for part in (*np.split(qkv, [256, 512]), gates)
            ]
            stored[f"blk.{layer}.ssm_in.weight"] = np.vstack(np.hstack(parts)), kind
        return stored

    source = standin("tiny-qwen3next", "q8_0")
    older = open_checkpoint(rewrite(source, tmp_path / "a.gguf", edit=interleave))
    np.testing.assert_array_equal(run(older), run(open_checkpoint(source)))
    assert not older.mappable


def test_gemmas_fused_attention_splits_by_its_own_layers_heads(standin, tmp_path):
    def fuse(stored):
        parts = [stored.pop(f"blk.0.attn_{name}.weight") for name in "qkv"]
        return stored | {"blk.0.attn_qkv.weight": (np.vstack([x for x, _ in parts]), parts[0][1])}

    source = standin("tiny-gemma4", "q8_0")
    fused = open_checkpoint(rewrite(source, tmp_path / "a.gguf", edit=fuse))
    np.testing.assert_array_equal(run(fused), run(open_checkpoint(source)))


def test_gemmas_router_may_be_quantised(standin):
    checkpoint = open_checkpoint(standin("tiny-gemma4", "q8_0", quantised_small=True))
    assert checkpoint.tensors["blk.0.ffn_gate_inp.weight"].scales is None
    assert np.isfinite(run(checkpoint)).all()


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("attention.shared_kv_layers", 2, "E2B and E4B"),
        ("embedding_length_per_layer_input", 256, "E2B and E4B"),
        ("attention.sliding_window_pattern", [True], "which layers slide"),
        ("attention.sliding_window", 0, "not a count"),
    ],
)
def test_a_gemma_that_would_run_wrongly_is_refused(standin, key, value, named):
    checkpoint = open_headers(standin("tiny-gemma4", "q8_0"))
    with pytest.raises(ModelError, match=named):
        load_model(checkpoint.with_hyperparameters({key: value}))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "qwen3", "use_sliding_window": True}, "sliding window"),
        ({"model_type": "qwen3_moe"}, "do not add up to 1"),
        ({"model_type": "qwen3_next", "mlp_only_layers": [0]}, "only some layers"),
        ({"model_type": "gemma4_text"}, "E2B and E4B"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"]}, "other layers"),
        ({"model_type": "gpt_oss", "swiglu_limit": 9}, "another activation"),
        ({"model_type": "qwen4_exp"}, "qwen3_5_moe, qwen3_5, qwen3_next, .*gemma4, gpt_oss, llama"),
    ],
)
def test_a_folder_that_would_run_wrongly_is_refused(tmp_path, config, named):
    with pytest.raises(ModelError, match=named):
        open_headers(write_folder(tmp_path, LLAMA | config))
