"""Drafts against an MTP layer built from transformers' layers, with random weights."""

import copy
import functools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends import create_backend
from pintpot.core.step import EMBEDDED, Capacity, Span
from pintpot.loader import load_model, open_checkpoint
from tests.oracles.drive import DEVICES, random_tokens
from tests.oracles.mtp_head import MtpHead, drafts, save_folder, save_gguf, torch
from tests.oracles.test_transformers import EXPERTS, HYBRID, randomise, transformers

DEPTH = 4
# Only our float16 keys and values differ. The wrong wirings below miss by far more.
TOLERANCE = 0.01
CAPACITY = Capacity(pages=2, slots=1, step_tokens=64, step_spans=1, step_outputs=1)
PAGES = np.array([1, 0], np.int32)
SMALL = {
    "num_hidden_layers": 2,
    "layer_types": HYBRID["layer_types"][:2],
    "linear_num_value_heads": 2,
}
EVERY_TOKEN = list(range(HYBRID["vocab_size"]))
COMMON_TOKENS = [*range(192), *range(448, HYBRID["vocab_size"])]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, saver):
        t = transformers
        if name == "moe":
            model = t.Qwen3_5MoeForCausalLM(t.Qwen3_5MoeTextConfig(**EXPERTS | SMALL))
        else:
            model = t.Qwen3_5ForCausalLM(
                t.Qwen3_5TextConfig(**HYBRID | SMALL, intermediate_size=160)
            )
        head = MtpHead(model)
        randomise(torch.nn.ModuleList([model, head]).eval(), torch.float32)
        path = saver(model, head, tmp_path_factory.mktemp(name))
        return model, head, load_model(open_checkpoint(path), mtp=True)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield save
    torch.set_num_threads(threads)


def assert_same(draft, expected):
    tokens, chances = expected
    assert draft.tokens.tolist() == tokens
    assert np.abs(np.log(draft.probabilities / chances)).max() < TOLERANCE


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("saver", [save_folder, save_gguf])
@pytest.mark.parametrize("name", ["moe", "dense"])
def test_drafts_match_several_steps_deep(saved, name, saver, device):
    """From the second token on, and across a page's edge."""
    model, head, ours = saved(name, saver)
    tokens, start = random_tokens(80), 0
    embeddings = model.model.embed_tokens(torch.tensor(tokens))
    with closing(create_backend(ours, CAPACITY, device, 1)) as backend:
        for end, full_vocab in ((1, False), (4, True), (62, False), (70, False)):
            backend.step([Span(tokens[start:end], start, PAGES, 0)])
            (draft,) = backend.draft(
                [Span(tokens[end : end + 1], end, PAGES, 0)], [DEPTH], full_vocab=full_vocab
            )
            allowed = EVERY_TOKEN if full_vocab else COMMON_TOKENS
            assert_same(draft, drafts(model, head, embeddings[: end + 1], DEPTH, allowed))
            start = end


@pytest.mark.parametrize("device", DEVICES)
def test_drafts_match_after_an_image(saved, device):
    model, head, ours = saved("moe", save_gguf)
    tokens = random_tokens(20)
    embeddings = model.model.embed_tokens(torch.tensor(tokens)).detach()
    embeddings[3:15] = torch.randn(
        12, embeddings.shape[1], generator=torch.Generator().manual_seed(0)
    )
    tokens[3:15] = EMBEDDED
    grid = [(3, 3 + y, 3 + x) for y in range(3) for x in range(4)]
    text = [[(each,) * 3 for each in run] for run in (range(3), range(7, 12 + DEPTH))]
    positions = np.array([*text[0], *grid, *text[1]], np.int32)
    expected = drafts(model, head, embeddings, DEPTH, COMMON_TOKENS, torch.tensor(positions.T))
    with closing(create_backend(ours, CAPACITY, device, 1)) as backend:
        image = embeddings[3:15].numpy()
        backend.step([Span(tokens[:19], 0, PAGES, 0, 1, positions[:19], image)])
        (draft,) = backend.draft([Span(tokens[19:], 19, PAGES, 0, 1, positions[19:20])], [DEPTH])
    assert_same(draft, expected)


@pytest.mark.parametrize("fault", ["attends to index 0", "cache not filled"])
def test_a_fault_in_the_layers_cache_would_be_seen(saved, fault, monkeypatch):
    """A small trained layer hardly needs its attention, so acceptance cannot show these."""
    model, head, ours = saved("moe", save_gguf)
    ours, tokens = copy.copy(ours), random_tokens(5)
    if fault == "cache not filled":
        monkeypatch.setattr("pintpot.backends.reference.ops.ReferenceOps.store", lambda *_: None)
    else:
        mixer = replace(ours.mtp.mixer, core=replace(ours.mtp.attention, skips_first=False))
        ours.mtp = replace(ours.mtp, mixer=mixer, layer=replace(ours.mtp.layer, mixer=mixer))
    backend = create_backend(ours, CAPACITY, "reference", 1)
    backend.step([Span(tokens[:4], 0, PAGES, 0)])
    (draft,) = backend.draft([Span(tokens[4:], 4, PAGES, 0)], [DEPTH])
    embeddings = model.model.embed_tokens(torch.tensor(tokens))
    _, chances = drafts(model, head, embeddings, DEPTH, COMMON_TOKENS)
    assert np.abs(np.log(draft.probabilities / chances)).max() > 5 * TOLERANCE
