"""GGUF files against llama.cpp. The truth is its answer on a float32 twin of the file."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.quants import MAINLINE_TYPES
from pintpot.loader import open_checkpoint
from tests.oracles import llama_cpp
from tests.oracles.drive import DEVICES, log_probs, median_errors, random_tokens
from tests.support.sample import sampled

# "every type" below has them all in one file.
TYPES = sampled(MAINLINE_TYPES, ["BF16", "MXFP4"])
FILES = {
    "ud_iq4_xs": {"mix": "ud_iq4_xs"},
    "ud_iq3_xxs with MTP": {"mix": "ud_iq3_xxs", "mtp": True},
    "ud_q4_k_xl fused and split": {"mix": "ud_q4_k_xl", "fused": True, "shards": 3},
    "apex_compact with quantised routers": {"mix": "apex_compact", "quantised_small": True},
    "every type": {"mix": "every"},
    "dense": {"size": "tiny-dense", "mix": "Q8_0"},
    "llama": {"size": "tiny-llama", "mix": "Q8_0"},
    "qwen3": {"size": "tiny-qwen3", "mix": "Q8_0"},
    "qwen3moe": {"size": "tiny-qwen3moe", "mix": "q4_k_m"},
    "qwen3next": {"size": "tiny-qwen3next", "mix": "q4_k_m"},
    "gemma4": {"size": "tiny-gemma4", "mix": "q4_k_m"},
    # Dense, since at this tight a bound one near tie in a router fails every token after it.
    "gemma4 in floats": {"size": "tiny-gemma4-dense", "mix": "F16"},
    "gemma4, dense": {"size": "tiny-gemma4-dense", "mix": "Q4_0"},
    "gpt-oss": {"size": "tiny-gpt-oss", "mix": "mxfp4_moe"},
}


@dataclass(frozen=True)
class Oracle:
    checkpoint: Checkpoint
    truth: np.ndarray
    own_errors: dict[str, float]

    def check(self, checkpoint: Checkpoint, device: str) -> None:
        errors = median_errors(log_probs(checkpoint, device, random_tokens()), self.truth)
        for phase, error in errors.items():
            own = self.own_errors[phase]
            print(f"{checkpoint.name}, {device}, {phase}: {error:.4f}; llama.cpp {own:.4f}")
        for phase, error in errors.items():
            assert error <= max(1.5 * self.own_errors[phase], 0.01), f"too far off in {phase}"


@pytest.fixture(scope="module")
def oracle(standin, tmp_path_factory):
    @functools.cache
    def ask(**options) -> Oracle:
        llama_cpp.program("llama-server")  # skip before writing anything
        path, tokens = standin(**options), random_tokens()
        checkpoint = open_checkpoint(path)
        vocab = checkpoint.tensors["token_embd.weight"].shape[0]
        twin = llama_cpp.float32_twin(path, tmp_path_factory.mktemp("twin") / "twin.gguf")
        truth = llama_cpp.log_probs(twin, tokens, vocab, 5, *llama_cpp.EXACT)
        twin.unlink()
        own_errors = median_errors(llama_cpp.log_probs(path, tokens, vocab, 32), truth)
        assert max(own_errors.values()) < 0.25, "the oracle is too noisy to tell right from wrong"
        return Oracle(checkpoint, truth, own_errors)

    return ask


@pytest.mark.parametrize("device", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", TYPES)
def test_each_type_is_as_accurate_as_in_llama_cpp(oracle, kind, device):
    case = oracle(mix=kind)
    case.check(case.checkpoint, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", sampled(FILES, ["ud_iq4_xs", "every type", "llama", "gemma4", "gpt-oss"])
)
def test_each_kind_of_file_is_as_accurate_as_in_llama_cpp(oracle, name, device):
    case = oracle(**FILES[name])
    case.check(case.checkpoint, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["ud_iq4_xs", "llama"])
def test_the_wrong_order_of_value_heads_or_rotary_rows_is_caught(oracle, name, device):
    case = oracle(**FILES[name])
    with pytest.raises(AssertionError, match="too far off"):
        case.check(replace(case.checkpoint, row_order="hf"), device)


def test_llama_cpp_reads_the_demo_model(demo_model):
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    with llama_cpp.serve(demo_model) as client:
        answer = client.post("/completion", json={"prompt": prompt, "n_predict": 16, "top_k": 1})
    assert "Paris" in answer.json()["content"]
    assert answer.json()["stop_type"] == "eos"
