"""A wrong wiring of the MTP layer changes no output, so only a trained layer can show it.

In the language here, a Latin square gives each token from the two before it. So a draft needs both
of the layer's inputs, and either one alone says nothing.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.cpu.recorder import CpuRecorder
from pintpot.core.config import EngineConfig, SpeculationConfig
from pintpot.engine import Engine
from pintpot.loader import load_model, open_checkpoint
from tests.oracles.mtp_head import MtpHead, save_folder, save_gguf, torch
from tests.oracles.test_transformers import HYBRID, transformers
from tests.support.driver import capacity_for, greedy, together

pytestmark = pytest.mark.full

LETTERS, LENGTH, DEPTH, STEPS = 12, 64, 3, 400
VOCABULARY = 512
# Half of them lie at the end of the vocabulary, as special tokens do.
IDS = np.r_[: LETTERS // 2, VOCABULARY - LETTERS // 2 : VOCABULARY]
_ROWS, _COLUMNS, _NAMES = (np.random.default_rng(seed).permutation(LETTERS) for seed in range(3))
SQUARE = _NAMES[(_ROWS[:, None] + _COLUMNS) % LETTERS]
CONFIG = HYBRID | {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}


def sentences(random, count):
    letters = list(random.integers(LETTERS, size=(2, count)))
    while len(letters) < LENGTH:
        letters.append(SQUARE[letters[-2], letters[-1]])
    return IDS[np.stack(letters, axis=1)]


def loss_of(model, head, ids):
    """The model's own, and that of each step of a draft."""
    hidden, loss = model.model(ids, use_cache=False).last_hidden_state, 0
    for ahead in range(1, DEPTH + 2):
        logits, targets = model.lm_head(hidden[:, 1:-1]), ids[:, 1 + ahead :]
        loss += torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        if ahead <= DEPTH:
            hidden = head(model.model.embed_tokens(ids[:, ahead:]), hidden[:, :-1])
    return loss


def train():
    model = transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig(**CONFIG))
    both, random = torch.nn.ModuleList([model, head := MtpHead(model)]), np.random.default_rng(0)
    for name, weight in both.named_parameters():
        if "norm" in name and "attn" not in name:  # far from 1, so that each one matters
            weight.data = torch.randn_like(weight) - 1
        elif weight.ndim > 1:
            weight.data = torch.randn_like(weight) / weight.shape[-1] ** 0.5
    optimiser = torch.optim.Adam(both.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=STEPS)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss_of(model, head, torch.tensor(sentences(random, 8))).backward()
        torch.nn.utils.clip_grad_norm_(both.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    return model, head


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, head = train()
    torch.set_num_threads(threads)
    savers = {"safetensors": save_folder, "gguf": save_gguf}
    return {name: save(model, head, tmp_path_factory.mktemp(name)) for name, save in savers.items()}


def acceptance(model):
    """Three at a time, and later ones resume from the prefix cache. The text must be right."""
    texts = sentences(np.random.default_rng(1), 6).tolist()
    runs, capacity = [], capacity_for(16 * LENGTH, parallel=3, ubatch_size=32, snapshots=24)
    with closing(CpuBackend(model, capacity, 1)) as backend:
        engine = Engine(
            backend,
            EngineConfig(16 * LENGTH, 3, 32, speculation=SpeculationConfig.of("mtp", DEPTH)),
        )
        with closing(engine):
            for given, end in ((10, 30), (32, 60)):
                requests = [greedy(text[:given], end - given) for text in texts]
                runs += together(engine, *requests)
                assert [run.ids for run in runs[-6:]] == [text[given:end] for text in texts]
    assert any(run.finish.cached_tokens for run in runs)
    counts = [run.finish.drafts["mtp"] for run in runs]
    return sum(each.accepted for each in counts) / sum(each.drafted for each in counts)


def with_fusion(model, **changes):
    model.mtp = replace(model.mtp, fusion=replace(model.mtp.fusion, **changes))


def inputs_swapped(model, monkeypatch):
    fuse = CpuRecorder.fuse
    monkeypatch.setattr(CpuRecorder, "fuse", lambda ops, a, b, fusion: fuse(ops, b, a, fusion))


def norms_swapped(model, monkeypatch):
    fusion = model.mtp.fusion
    with_fusion(model, first_norm=fusion.second_norm, second_norm=fusion.first_norm)


def norms_without_their_one(model, monkeypatch):
    for norm in (model.mtp.fusion.first_norm, model.mtp.fusion.second_norm):
        norm.weight[:] -= 1


def state_from_before_the_output_norm(model, monkeypatch):
    real, plain = (
        CpuRecorder.previous_hidden,
        replace(model.norm, weight=np.ones_like(model.norm.weight)),
    )
    monkeypatch.setattr(CpuRecorder, "previous_hidden", lambda ops, x, norm: real(ops, x, plain))


def output_norm_for_the_layers_own(model, monkeypatch):
    model.mtp = replace(model.mtp, norm=model.norm)


def state_not_passed_from_draft_to_draft(model, monkeypatch):
    guess = CpuBackend.mtp_forward

    def stale(backend, spans, previous, full_vocab):
        return previous, guess(backend, spans, previous, full_vocab)[1]

    monkeypatch.setattr(CpuBackend, "mtp_forward", stale)


def no_special_tokens(model, monkeypatch):
    model.mtp = replace(model.mtp, rare=range(model.mtp.rare.start, VOCABULARY))
    draft = CpuBackend.draft
    monkeypatch.setattr(
        CpuBackend, "draft", lambda self, spans, counts, *_, **__: draft(self, spans, counts)
    )


WRONG_WIRINGS = (
    inputs_swapped,
    norms_swapped,
    norms_without_their_one,
    state_from_before_the_output_norm,
    output_norm_for_the_layers_own,
    state_not_passed_from_draft_to_draft,
    no_special_tokens,
)


def test_over_four_drafts_in_five_are_accepted_but_with_no_wrong_wiring(trained):
    """One test, so that parallel workers do not each train a model."""
    right = {
        name: acceptance(load_model(open_checkpoint(path), mtp=True))
        for name, path in trained.items()
    }
    wrong = {}
    for rewire in WRONG_WIRINGS:
        with pytest.MonkeyPatch.context() as monkeypatch:
            model = load_model(open_checkpoint(trained["gguf"]), mtp=True)
            rewire(model, monkeypatch)
            wrong[rewire.__name__] = acceptance(model)
    assert min(right.values()) > 0.8, right
    assert max(wrong.values()) < 0.8, wrong
