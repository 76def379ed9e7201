"""FP8 and NVFP4 folders against transformers on the same weights, dequantised.

compressed-tensors rounds, packs and unpacks every matrix. Qwen's and NVIDIA's forms differ from its
own only in the names of the scales, and in the direction of NVFP4's last one.
"""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest

from pintpot.formats.quants import to_floats
from pintpot.loader import open_checkpoint
from tests.oracles.drive import log_probs, median_errors, random_tokens
from tests.oracles.required import import_oracle
from tests.oracles.test_transformers import build, check, randomise, truth
from tests.support.model_files.quantised_folder import DECLARED, keeps_whole, scheme_of

torch = import_oracle("torch")
import_oracle("compressed_tensors")

each_form = pytest.mark.parametrize("form", DECLARED)

# The CPU rounds activations to int8, 0.6% in each product, on logits that spread over a few units.
ROUNDED = 0.06


def pack(weight, scheme: str):
    """The module's tensors, and the weights that they stand for."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import NaiveQuantizationCompressor, NVFP4PackedCompressor
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    preset = {"fp8 blocks": "FP8_BLOCK", "fp8": "FP8"}.get(scheme, "NVFP4")
    how, sizes, one = ct.preset_name_to_scheme(preset, ["Linear"]), weight.abs(), torch.ones(())
    if preset == "NVFP4":
        whole = generate_gparam(weight.min(), weight.max())
        peaks = sizes.reshape(len(weight), -1, 16).amax(-1)
        scale, _ = calculate_qparams(-peaks, peaks, how.weights, whole)
        given = {"weight": weight, "weight_scale": scale, "weight_global_scale": whole}
        parts = NVFP4PackedCompressor.compress(given, how)
        # Its own unpacking rounds to BF16, which holds only the product with the groups' scales.
        unscaled = NVFP4PackedCompressor.decompress(parts | {"weight_global_scale": one}, how)
        exact = unscaled["weight"].float() / whole
        if scheme == "nvfp4 packed":
            return parts | {"input_global_scale": one[None]}, exact
        renamed = {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"]}
        return renamed | {"weight_scale_2": 1 / whole[0], "input_scale": one}, exact
    blocks = torch.nn.functional.max_pool2d(sizes[None], 128, ceil_mode=True)[0]
    peaks = sizes.max() if preset == "FP8" else blocks
    scale = calculate_qparams(-peaks, peaks, how.weights)[0].bfloat16().float()
    codes = NaiveQuantizationCompressor.compress({"weight": weight, "weight_scale": scale}, how)
    exact = dequantize(codes["weight"], scale, args=how.weights, dtype=torch.float32)
    if preset == "FP8":
        return {"weight": codes["weight"], "weight_scale": scale[0], "input_scale": one}, exact
    return {"weight": codes["weight"], "weight_scale_inv": scale.bfloat16()}, exact


def unstacked(name: str, weight):
    """Views, so that writing to them changes the model."""
    module, _, stack = name.rpartition(".")
    if not module.endswith(".experts"):
        return {name: weight}
    parts = stack.removesuffix("_proj").split("_")
    return {
        f"{module}.{expert}.{part}_proj.weight": rows
        for expert, matrix in enumerate(weight)
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def with_draft_layer(weights):
    layer, hidden = "model.language_model.layers.3.", weights["lm_head.weight"].shape[1]
    draft = {n.replace(layer, "mtp.layers.0."): w.clone() for n, w in weights.items() if layer in n}
    draft["mtp.fc.weight"] = torch.eye(hidden, 2 * hidden)
    for number, norm in enumerate(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")):
        draft[f"mtp.{norm}.weight"] = torch.full((hidden,), number / 4)
    return weights | draft


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    from safetensors.torch import save_file

    @functools.cache
    def save(form: str):
        model, folder = build("multimodal").eval(), tmp_path_factory.mktemp(form)
        randomise(model, torch.bfloat16)
        files, gains = {}, np.random.default_rng(0)
        for whole_name, whole in with_draft_layer(model.float().state_dict()).items():
            apart = next((f"_{p}" for p in ("mtp", "visual") if f"{p}." in whole_name), "")
            file = files.setdefault(f"model{apart if form == 'redhat' else ''}.safetensors", {})
            if keeps_whole(form, whole_name):
                file[whole_name] = whole.bfloat16()
                continue
            for name, weight in unstacked(whole_name, whole).items():
                if scheme := scheme_of(form, name):  # no two of its scales are alike
                    parts, weight[:] = pack(weight * gains.uniform(0.6, 1.4), scheme)
                    file |= {name.removesuffix("weight") + p: x.clone() for p, x in parts.items()}
                else:
                    file[name] = weight.bfloat16()
        for name, tensors in files.items():
            save_file(tensors, folder / name)
        config = model.config.to_dict() | {"quantization_config": DECLARED[form]}
        (folder / "config.json").write_text(json.dumps(config))
        expected = truth(model, input_ids=torch.tensor(random_tokens()[None]).long())
        return open_checkpoint(folder), expected

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield save
    torch.set_num_threads(threads)


@each_form
def test_logits_are_those_of_the_dequantised_weights(saved, form):
    checkpoint, expected = saved(form)
    check(log_probs(checkpoint, "reference", random_tokens()), expected)
    errors = median_errors(log_probs(checkpoint, "cpu", random_tokens()), expected)
    print(errors)
    assert max(errors.values()) < ROUNDED


@each_form
def test_one_experts_scale_on_another_is_caught(saved, form):
    checkpoint, expected = saved(form)
    tensors = {
        name: replace(t, scales=replace(t.scales, values=np.roll(t.scales.values, 1, axis=0)))
        for name, t in checkpoint.tensors.items()
        if t.scales and "_exps" in name
    }
    wrong = replace(checkpoint, tensors={**checkpoint.tensors, **tensors})
    errors = median_errors(log_probs(wrong, "cpu", random_tokens()), expected)
    print(errors)
    assert min(errors.values()) > ROUNDED


@each_form
def test_the_draft_layer_follows_the_others(saved, form):
    checkpoint, _ = saved(form)
    counts = (checkpoint.hyperparameters[key] for key in ("block_count", "nextn_predict_layers"))
    assert tuple(counts) == (5, 1)
    for number, norm in enumerate(("enorm", "hnorm", "shared_head_norm")):
        assert (to_floats(checkpoint.tensors[f"blk.4.nextn.{norm}.weight"]) == 1 + number / 4).all()
    assert checkpoint.tensors["blk.4.ffn_up_exps.weight"].type == (
        "FP8" if form == "fp8" else "BF16"
    )
