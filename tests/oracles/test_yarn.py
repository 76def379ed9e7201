"""Stretched ropes against transformers, from config.json through to the logits."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.loader import load_model, open_checkpoint
from tests.oracles import test_transformers as plain
from tests.oracles.drive import DEVICES

transformers = plain.transformers
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SCALINGS = {
    "yarn": YARN,
    "tuned": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.3},
    "linear": {"rope_type": "linear", "factor": 2.0},
}


def save(folder, scaling):
    rope = plain.HYBRID["rope_parameters"] | scaling
    options = plain.HYBRID | {"rope_parameters": rope, "max_position_embeddings": 256}
    config = transformers.Qwen3_5TextConfig(**options, intermediate_size=160)
    model = transformers.Qwen3_5ForCausalLM(config).eval()
    plain.randomise(model, plain.torch.float32)
    model.save_pretrained(folder)
    return model, open_checkpoint(folder)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_logits_match_and_would_not_without_the_scaling(tmp_path, scaling):
    model, checkpoint = save(tmp_path, SCALINGS[scaling])
    for device in DEVICES:
        plain.check_text(model, checkpoint, device)
    unscaled = {**checkpoint.hyperparameters, "rope.scaling.type": "none"}
    with pytest.raises(AssertionError, match="too far off"):
        plain.check_text(model, replace(checkpoint, hyperparameters=unscaled), "cpu")


def test_qwens_own_stretch_gives_transformers_frequencies(tmp_path):
    scaling = YARN | {"original_max_position_embeddings": 262144, "rope_theta": 1e7}
    model, checkpoint = save(tmp_path, scaling | {"partial_rotary_factor": 0.5})
    ours = load_model(checkpoint)
    rope, theirs = ours.mixers[1].rope, model.model.rotary_emb
    np.testing.assert_allclose(rope.frequencies, theirs.inv_freq, rtol=1e-6)
    assert rope.magnitude == pytest.approx(theirs.attention_scaling)
    assert ours.context_length == 4 * 262144
