"""A refusal says by how much, and each of its suggestions works as typed."""

import re

import pytest

from pintpot.errors import SettingsError

WHOLE = 262_144
EXACT = {"ctx_size": WHOLE, "cache_type_k": "f16", "cache_type_v": "f16"}
KEYS = {
    "-c": "ctx_size",
    "-ctk": "cache_type_k",
    "-ctv": "cache_type_v",
    "-np": "parallel",
    "-ub": "ubatch_size",
    "-ngl": "n_gpu_layers",
    "-ts": "tensor_split",
}


def suggestions(message):
    def value(text):
        if "," in text:
            return tuple(map(int, text.split(",")))
        return int(text) if text.isdigit() else text or True

    for suggestion in message.rpartition(": ")[2].removesuffix(".").split(", or "):
        pairs = re.findall(r"(-[-a-z]+) ?([^-\s]*)", suggestion)
        yield {KEYS.get(flag, flag[2:].replace("-", "_")): value(text) for flag, text in pairs}


def refusal(plan, *arguments, **flags):
    with pytest.raises(SettingsError) as caught:
        plan(*arguments, **flags)
    return str(caught.value)


@pytest.mark.parametrize(
    ("flags", "blamed", "least"),
    [
        ({"vram": [20.5], "n_gpu_layers": 99, "n_cpu_moe": 0, **EXACT}, "GPU 0", 3),
        ({"vram": [6], "n_gpu_layers": 99, **EXACT}, "GPU 0", 3),
        ({"vram": [24, 3], "tensor_split": (1, 20), "n_gpu_layers": 99, **EXACT}, "GPU 1", 2),
        ({"vram": [8], "expert_cache": 8192, "n_gpu_layers": 99}, "GPU 0", 1),
        ({"vram": [0.25], "device": "cuda"}, "GPU 0", 1),
        ({"ram": 20.5, "mmap": False, **EXACT}, "RAM", 2),
        ({"ram": 24, "parallel": 256, "ubatch_size": 65536}, "RAM", 1),
    ],
)
def test_every_suggestion_fits(plan, full, flags, blamed, least):
    message = refusal(plan, full, **flags)
    assert re.search(rf"\. {blamed}.* needs .* and has .*: .* short\. This would fit: ", message)
    changes = list(suggestions(message))
    assert least <= len(changes) <= 3
    for change in changes:
        assert not plan(full, **flags | change).paged_out


def test_a_suggested_cache_is_the_most_exact_that_fits(plan, full):
    message = refusal(plan, full, [20], n_gpu_layers=99, n_cpu_moe=0, **EXACT)
    assert "would fit: -ctk turbo8 -ctv turbo8, or" in message


def test_the_shortage_is_what_would_make_it_fit(plan, full):
    flags = {"n_gpu_layers": 99, "n_cpu_moe": 0, **EXACT}
    short = float(re.search(r"([\d.]+) GiB short", refusal(plan, full, [18], **flags))[1])
    plan(full, [18 + short + 0.1], **flags)
    refusal(plan, full, [18 + short - 0.1], **flags)


def test_the_suggested_context_is_nearly_the_longest(plan, full):
    flags = {"vram": [19], "n_gpu_layers": 99, "n_cpu_moe": 0, **EXACT}
    changes = suggestions(refusal(plan, full, **flags))
    longest = next(change["ctx_size"] for change in changes if list(change) == ["ctx_size"])
    refusal(plan, full, **flags | {"ctx_size": longest + 8192})


def test_weights_beyond_memory_warn_if_mapped_and_are_refused_if_not(plan, full):
    made = plan(full, ram=12)
    assert (made.memories[0].peak, made.weights_fit, made.speed) == (12 * 2**30, False, None)
    assert re.search(r"by (7\.\d GiB)\. .* A file \1 smaller would fit", made.warnings[0])
    assert "from disk: --mmap" in refusal(plan, full, ram=12, mmap=False)


@pytest.mark.parametrize("ram", [5, 16, 18.5])
def test_the_cpu_keeps_the_whole_context_when_weights_must_be_read_again(plan, full, ram):
    made = plan(full, ram=ram)
    assert (made.ctx_size, made.memories[0].peak) == (262_144, ram * 2**30)
    assert made.paged_out
    assert ("This would fit: -c " in made.warnings[0]) == (ram > 18)


def test_a_gpu_gives_up_context_since_it_claims_its_cache_at_once(plan, full):
    assert plan(full, [8], ram=8).ctx_size == 32_768


def test_a_cache_that_crowds_out_the_weights_warns_with_what_would_not(plan, full):
    made = plan(full, ram=20.5, **EXACT)
    assert made.weights_fit
    changes = list(suggestions(made.warnings[0]))
    assert len(changes) >= 2
    assert not any(plan(full, ram=20.5, **EXACT | change).paged_out for change in changes)


def test_with_almost_no_memory_nothing_is_suggested(plan, full):
    assert "Close other programs" in refusal(plan, full, ram=0.01)


def test_a_refusal_says_why_a_gpu_could_not_help(plan, standin):
    message = refusal(plan, standin(), None, gpu=("GTX 1080 Ti", "3090"), tensor_split=(1, 1))
    assert re.search(r"too old.* would fit: -ts 0,8", message)
