"""Pixels, embeddings and the logits after images against transformers, with a random encoder."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest

from pintpot import engine, vision
from pintpot.loader import open_checkpoint
from pintpot.options import Options
from pintpot.runtime.loading import load_backend
from tests.backends.gpu.steps import HALF
from tests.oracles.test_transformers import HYBRID, randomise, torch, transformers, truth
from tests.support.driver import alone, greedy
from tests.vision.images import photo, saved, worst_error
from tools.vision_standin import TINY, weights

TOKENS = vision.TokenRange(4, 40)
WIDTH, VOCABULARY = HYBRID["hidden_size"], HYBRID["vocab_size"]
START, END, PAD = 760, 761, 762
# One is shrunk and wider than the position table; one is tall, and half transparent.
IMAGES = [photo(300, 190), photo(70, 100, seed=1)]
IMAGES[1].putalpha(IMAGES[1].getchannel("G"))

# Relative to a row's length. The reference rounds only the language model's keys and values; the
# others round both sides of each product to about eleven bits.
TOLERANCES = {"reference": 0.0002, "cpu": HALF, "gpu": HALF}


def processor(tokens=TOKENS):
    size = {"shortest_edge": 1024 * tokens.minimum, "longest_edge": 1024 * tokens.maximum}
    return transformers.Qwen2VLImageProcessorPil(
        size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """The model in transformers, and saved by it. Dense, as near-ties among experts blur errors."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config = transformers.Qwen3_5Config(
        text_config=HYBRID | layers | {"intermediate_size": 160},
        vision_config=TINY | {"out_hidden_size": WIDTH},
        vision_start_token_id=START,
        vision_end_token_id=END,
        image_token_id=PAD,
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    randomise(model, torch.float32)
    encoder = {
        name: torch.tensor(each) for name, each in weights(TINY | {"out_hidden_size": WIDTH})
    }
    model.model.visual.load_state_dict(encoder)
    folder, threads = tmp_path_factory.mktemp("multimodal"), torch.get_num_threads()
    model.save_pretrained(folder, max_shard_size="2MB")
    torch.set_num_threads(1)
    yield model, open_checkpoint(folder)
    torch.set_num_threads(threads)


def centred(log_probs):
    return log_probs - np.mean(log_probs, axis=-1, keepdims=True)


def embeddings(model, image):
    inputs = processor()(image, return_tensors="pt")
    with torch.no_grad():
        return model.model.visual(inputs.pixel_values, inputs.image_grid_thw).pooler_output.numpy()


@pytest.mark.parametrize(
    "size", [(300, 190), (20, 33), (80, 112), (48, 144), (1, 1), (640, 33), (129, 3000)], ids=str
)
def test_pixels_match(tiny_encoder, size):
    image = photo(*size)
    image.putalpha(image.getchannel("R"))
    prepared = vision.ImageReader(TOKENS, 32).read(saved(image))
    expected = processor()(image, return_tensors="np")
    assert [1, 2 * prepared.rows, 2 * prepared.columns] == expected.image_grid_thw[0].tolist()
    first_frame = expected.pixel_values.reshape(-1, 3, 2, 256)[:, :, 0].reshape(-1, 768)
    assert np.abs(tiny_encoder()._patches(prepared.pixels()) - first_frame).max() < 1e-6


def test_grids_match_over_the_makers_range():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    rng, tokens = np.random.default_rng(0), vision.TokenRange(64, 16384)
    for height, width in (2 ** rng.uniform(5.5, 13, (3000, 2))).astype(int).tolist():
        expected = smart_resize(height, width, 32, 65_536, 16_777_216)
        assert tokens.grid(height, width, 32) == (expected[0] // 32, expected[1] // 32)


@pytest.mark.parametrize(
    ("source", "tolerance"),
    [("safetensors", 1e-5), ("F32", 1e-5), ("F16", 0.002), ("BF16", 0.016), ("Q8_0", 0.02)],
)
def test_the_reference_differs_only_by_the_files_rounding(
    oracle, tiny_encoder, start, source, tolerance
):
    checkpoint = oracle[1]
    if source == "safetensors":
        model = vision.find_encoder(str(checkpoint.path), checkpoint).model
    else:
        model = tiny_encoder(source, out_hidden_size=WIDTH)
    encoder = start(model, "reference", TOKENS)
    found = encoder.encode(encoder.reader.read(saved(IMAGES[0])))
    assert worst_error(found, embeddings(oracle[0], IMAGES[0])) < tolerance


@pytest.mark.parametrize(
    ("source", "where"),
    [
        ("safetensors", "reference"),
        ("safetensors", "cpu"),
        pytest.param("safetensors", "gpu", marks=pytest.mark.full),
        ("F16", "cpu"),
        pytest.param("F16", "gpu", marks=pytest.mark.full),
    ],
)
def test_embeddings_and_the_logits_after_one_and_two_images(request, oracle, mmproj, source, where):
    model, checkpoint = oracle
    settings = Options.of(
        str(checkpoint.path),
        device=request.getfixturevalue("gpu_device")[0] if where == "gpu" else where,
        mmproj=None if source == "safetensors" else str(mmproj(source, out_hidden_size=WIDTH)),
        image_min_tokens=TOKENS.minimum,
        image_max_tokens=TOKENS.maximum,
        ctx_size=128,
        ubatch_size=32,  # cuts the first image
        parallel=1,
        threads=2,
        spec_type="none",
    )
    loaded = load_backend(settings)
    assert loaded.plan.fit.layout.encoder_on_gpu == (where == "gpu")
    running = loaded.start_engine()
    prompt, images, encoded = [5, 6, 7], [], []

    def embed(prepared):
        encoded.append(loaded.encoder.encode(prepared))
        return encoded[-1]

    with closing(loaded.encoder), closing(loaded.backend), closing(running):
        for count, image in enumerate(IMAGES, 1):
            seen = loaded.encoder.reader.read(saved(image))
            place = len(prompt) + 1, seen.rows, seen.columns
            images.append(engine.PromptImage(*place, seen.digest, partial(embed, seen)))
            prompt = [*prompt, START, *[PAD] * seen.tokens, END, 8, 9]
            run = alone(running, greedy(prompt, 2, top_logprobs=VOCABULARY, images=[*images]))
            assert run.finish.error is None
            assert len(encoded) == count
            assert worst_error(encoded[-1], embeddings(model, image)) < TOLERANCES[where]

            ids = torch.tensor([[*prompt, run.ids[0]]])
            inputs = processor()(IMAGES[:count], return_tensors="pt")
            expected = truth(model, input_ids=ids, mm_token_type_ids=(ids == PAD).int(), **inputs)
            found = [[value for _, value in sorted(token.top)] for token in run.events[:2]]
            assert worst_error(centred(found), centred(expected[-2:])) < TOLERANCES[where]
