"""Every option for loading and running a model, each declared once.

A declaration gives the field, its flag, its variable, its key in a settings file, its keyword in
`LLM`, its help and its check. Names are llama-server's. None leaves the choice to the planner.
After a change, run tools/flags_page.py.
"""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Self

from pintpot.core.kv_codecs import CODECS
from pintpot.errors import SettingsError
from pintpot.options import checks as c
from pintpot.options import values as v
from pintpot.options.flag import Flag

DEVICES = ("auto", "cpu", "cuda", "vulkan", "interpret", "reference")
MAX_IMAGE_TOKENS = 16384  # the most that Qwen3.6 was made for

_PREFERENCES = ("auto", "context", "quality", "speed")
_SPEC_TYPES = ("auto", "none", "ngram", "mtp")
_ROPE_TYPES = ("none", "linear", "yarn")
_REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")


def option(*flags: Flag, default: Any = None, check: c.Check | None = None) -> Any:
    """The first flag is the one that messages name. Each takes the field's name as its key."""
    return field(default=default, metadata={"flags": flags, "check": check})


# fmt: off
@dataclass(frozen=True)
class FitOptions:
    """What the planner's search is bound by."""

    ctx_size: int | None = option(
        Flag("model", "-c --ctx-size", v.tokens, "N",
             "context length that any one request can use (default: the most that fits)",
             auto=(0, -1)),
        check=c.whole(2, 2**24))
    prefer: str = option(
        Flag("model", "--prefer", v.one_of(*_PREFERENCES), "WHAT",
             "the priority when memory is short: auto (default), context, quality or speed"),
        default="auto", check=c.one_of(*_PREFERENCES))
    cache_type_k: str | None = option(
        Flag("fit", "-ctk --cache-type-k", str.lower, "TYPE",
             "KV cache type for keys: f16, bf16, fp8, q8_0, q5_0, q4_0, turbo8, turbo4, turbo3 "
             "or turbo2", auto=("auto",)),
        check=c.one_of(*CODECS))
    cache_type_v: str | None = option(
        Flag("fit", "-ctv --cache-type-v", str.lower, "TYPE",
             "KV cache type for values, from the same list", auto=("auto",)),
        check=c.one_of(*CODECS))
    k_cache_hadamard: bool | None = option(
        Flag("fit", "-khad --k-cache-hadamard", v.switch, None,
             "rotate keys before storing them as q8_0, q5_0 or q4_0, for accuracy (the default)"),
        Flag("fit", "--no-k-cache-hadamard", v.negated, None, "store keys without rotation"))
    v_cache_hadamard: bool | None = option(
        Flag("fit", "-vhad --v-cache-hadamard", v.switch, None, "rotate values too (the default)"),
        Flag("fit", "--no-v-cache-hadamard", v.negated, None, "store values without rotation"))
    parallel: int | None = option(
        Flag("fit", "-np --parallel", v.whole, "N", "requests that run at once",
             "LLAMA_ARG_N_PARALLEL", auto=(0, -1)),
        check=c.whole(1, 256))
    ubatch_size: int | None = option(
        Flag("fit", "-ub --ubatch-size", v.whole, "N", "prompt tokens in one prefill batch",
             "LLAMA_ARG_UBATCH"),
        check=c.whole(1, 65536))
    batch_size: int | None = option(
        Flag("fit", "-b --batch-size", v.at_least(1), "N", "an upper limit on -ub",
             "LLAMA_ARG_BATCH"),
        check=c.whole(1, 2**31))
    threads: int | None = option(
        Flag("fit", "-t --threads", v.whole, "N", "CPU threads", auto=(0, -1)),
        check=c.whole(1, 1024))
    device: str = option(
        Flag("placement", "-dev --device", str.lower, "DEVICE",
             "auto, cpu, cuda, vulkan, a list such as CUDA0,CUDA2, interpret or reference"),
        default="auto", check=c.one_of(*DEVICES))
    n_gpu_layers: int | None = option(  # the output head counts as one, and goes first
        Flag("placement", "-ngl --n-gpu-layers --gpu-layers", v.layers, "N",
             "how many layers to put on the GPUs, or all", auto=(-1,)),
        check=c.whole(0, 2**31))
    n_cpu_moe: int | None = option(
        Flag("placement", "-ncmoe --n-cpu-moe", v.at_least(0), "N",
             "keep the experts of the first N layers in RAM"),
        check=c.whole(0, 2**31))
    expert_cache: int | None = option(  # over all GPUs
        Flag("placement", "--expert-cache", v.mebibytes, "MIB",
             "VRAM for caching experts that are offloaded to RAM", auto=(-1,)),
        check=c.whole(0, 2**24))
    tensor_split: tuple[float, ...] | None = option(
        Flag("placement", "-ts --tensor-split", v.shares, "N,N", "each GPU's share of the layers"),
        check=c.shares)
    split_mode: str = option(
        Flag("placement", "-sm --split-mode",
             v.one_of("layer", "none", "row", "tensor", "graph", "attn"), "MODE",
             "layer (default), or none to use one GPU"),
        default="layer", check=c.one_of("layer", "none"))
    main_gpu: int = option(
        Flag("placement", "-mg --main-gpu", v.at_least(0), "N", "GPU for -sm none (default: 0)"),
        default=0, check=c.whole(0, c.MAX_GPUS - 1))
    mmap: bool = option(
        Flag("placement", "--no-mmap", v.negated, None,
             "read the weights into memory instead of mapping the file"),
        default=True)
    mlock: bool = option(
        Flag("placement", "--mlock", v.switch, None, "keep the weights from being paged out"),
        default=False)
    repack: bool | None = option(
        Flag("placement", "--repack -rtr --run-time-repack", v.switch, None,
             "on the CPU, make faster copies of some weights at start (default: if they fit)"),
        Flag("placement", "-nr --no-repack", v.negated, None,
             "run the weights as stored, which starts sooner"))
    no_mmproj_offload: bool = option(
        Flag("images", "--no-mmproj-offload", v.switch, None,
             "run the vision encoder on the CPU, to save VRAM"),
        default=False)
    cache_ram: int | None = option(
        Flag("cache", "-cram --cache-ram", v.mebibytes, "MIB",
             "RAM for caching prompts between requests", auto=(-1,)),
        check=c.whole(0, 2**24))


@dataclass(frozen=True)
class HardwareOptions:
    """Caps on this machine, or for `plan` another machine. Sizes are in bytes."""

    vram: tuple[int, ...] | None = option(
        Flag("fit", "--vram", v.memories, "SIZE,SIZE",
             "a limit on each GPU's memory, such as 24GiB; for plan, the size to assume"),
        check=c.memories)
    ram: int | None = option(
        Flag("fit", "--ram", v.memory, "SIZE", "a limit on RAM; for plan, the size to assume"),
        check=c.memory)
    gpu: tuple[str, ...] | None = option(
        Flag("fit", "--gpu", v.names, "NAME,NAME", 'GPUs to plan for, such as "RTX 3090"'),
        check=c.per_gpu)
    gpu_memory_utilization: float | None = option(
        Flag("fit", "--gpu-memory-utilization --device-memory-utilization", v.number, "X",
             "the fraction of each GPU's memory that may be used, up to 1"),
        check=c.fraction)


@dataclass(frozen=True)
class SpeculationOptions:
    spec_type: str = option(
        Flag("speculation", "--spec-type", v.one_of(*_SPEC_TYPES), "TYPE",
             "where drafts come from: auto (default; whichever is fastest), none, ngram or mtp"),
        default="auto", check=c.one_of(*_SPEC_TYPES))
    spec_draft_n_max: int | None = option(
        Flag("speculation", "--spec-draft-n-max --draft-max --draft --draft-n", v.at_least(0), "N",
             "the most tokens in a draft (default: 7, or 3 with --spec-type mtp)"),
        check=c.whole(0, 2**20))
    spec_draft_n_min: int = option(
        Flag("speculation", "--spec-draft-n-min --draft-min --draft-n-min", v.at_least(0), "N",
             "drop drafts shorter than N tokens (default: 0)"),
        default=0, check=c.whole(0, 2**20))
    spec_draft_model: str | None = option(
        Flag("speculation", "-md --spec-draft-model --model-draft", v.text, "FILE",
             "a file with the MTP layer (default: the one beside the model, or in its repository)"))

    @property
    def may_use_mtp(self) -> bool:
        return self.spec_type in ("auto", "mtp") and self.spec_draft_n_max != 0


@dataclass(frozen=True)
class VisionOptions:
    mmproj: str | None = option(
        Flag("images", "-mm --mmproj", v.text, "FILE",
             "the vision encoder (default: the one beside the model, or in its repository)"))
    no_mmproj: bool = option(
        Flag("images", "--no-mmproj --no-mmproj-auto --language-model-only", v.switch, None,
             "turn images off, which saves the vision encoder's memory"),
        default=False)
    image_min_tokens: int | None = option(
        Flag("images", "--image-min-tokens", v.whole, "N",
             "scale smaller images up to N tokens (default: 64)", auto=(0, -1)),
        check=c.whole(1, MAX_IMAGE_TOKENS))
    image_max_tokens: int | None = option(
        Flag("images", "--image-max-tokens", v.whole, "N",
             "scale larger images down to N tokens (default: 2048, 4096 on a GPU; at most 16384)",
             auto=(0, -1)),
        check=c.whole(1, MAX_IMAGE_TOKENS))


@dataclass(frozen=True)
class MediaOptions:
    media_path: str | None = option(
        Flag("images", "--media-path --allowed-local-media-path", v.text, "FOLDER",
             "allow file:// URLs for images in this folder"))
    allowed_media_domains: tuple[str, ...] = option(
        Flag("images", "--allowed-media-domains", v.names, "HOST...",
             "allow the server to fetch image URLs from these hosts (*: any public host)"),
        default=(), check=c.hosts)
    media_allow_private_urls: bool = option(
        Flag("images", "--media-allow-private-urls", v.switch, None,
             "let * also match hosts at private and loopback addresses"),
        default=False)


@dataclass(frozen=True)
class RopeOptions:
    """Laid over what the model's file says."""

    rope_scaling: str | None = option(
        Flag("rope", "--rope-scaling", v.one_of(*_ROPE_TYPES), "TYPE",
             "none, linear or yarn (default: the model's own, or yarn if -c needs it)"),
        check=c.one_of(*_ROPE_TYPES))
    rope_scale: float | None = option(
        Flag("rope", "--rope-scale", v.number, "X",
             "make the context X times as long (default: enough for -c)", auto=(0,)),
        check=c.number(1, 1024))
    rope_freq_base: float | None = option(
        Flag("rope", "--rope-freq-base --rope-theta", v.number, "X",
             "RoPE's base frequency (default: the model's)", auto=(0,)),
        check=c.number(2, 1e12))
    yarn_orig_ctx: int | None = option(
        Flag("rope", "--yarn-orig-ctx", v.tokens, "N",
             "the original context length, before scaling (default: the model's own)", auto=(0,)),
        check=c.whole(2, 2**24))
    yarn_ext_factor: float | None = option(
        Flag("rope", "--yarn-ext-factor", v.number, "X",
             "YaRN's extrapolation mix, from 0 (linear scaling) to 1 (default: 1)", auto=(-1,)),
        check=c.number(0, 1))
    yarn_attn_factor: float | None = option(
        Flag("rope", "--yarn-attn-factor", v.number, "X",
             "multiplies YaRN's scaling of queries and keys (default: 1)", auto=(-1,)),
        check=c.number(0.01, 100))
    yarn_beta_fast: float | None = option(
        Flag("rope", "--yarn-beta-fast", v.number, "X",
             "dimensions with over X rotations in the original context stay unscaled (default: 32)",
             auto=(-1,)),
        check=c.number(0.001, 1e6))
    yarn_beta_slow: float | None = option(
        Flag("rope", "--yarn-beta-slow", v.number, "X",
             "dimensions with under X rotations are fully scaled (default: 1)", auto=(-1,)),
        check=c.number(0.001, 1e6))

    @property
    def is_scaled(self) -> bool:
        """By these options, whatever the file says."""
        return (self.rope_scale or 1) > 1 and self.rope_scaling != "none"


@dataclass(frozen=True)
class DiskCacheOptions:
    slot_save_path: str | None = option(
        Flag("cache", "--slot-save-path", v.text, "FOLDER",
             "where to save prompts across restarts (default: serve uses your cache folder)"))
    cache_disk: int | None = option(
        Flag("cache", "--cache-disk", v.mebibytes, "MIB",
             "disk space for saved prompts (default: 32768; 0 saves nothing)", auto=(-1,)),
        check=c.whole(0, 2**31))

    @property
    def enabled(self) -> bool:
        return bool(self.slot_save_path) and self.cache_disk != 0


@dataclass(frozen=True)
class RequestOptions:
    max_queue: int = option(
        Flag("server", "--max-queue", v.at_least(0), "N",
             "how many requests may wait; further ones get HTTP 429 (default: 64)"),
        default=64, check=c.whole(0, 2**20))
    context_shift: bool = option(
        Flag("cache", "--context-shift", v.switch_or_auto, "[on|off]",
             "when the context is full, drop old tokens and continue"),
        default=False)
    keep: int = option(
        Flag("cache", "--keep", v.at_least(-1), "N",
             "tokens at the start that a context shift never drops "
             "(default: the system block; -1: the prompt)"),
        default=0, check=c.whole(-1, 2**24))


@dataclass(frozen=True)
class ChatOptions:
    reasoning: str = option(
        Flag("chat", "-rea --reasoning", v.on_off_auto, "[on|off|auto]",
             "whether the model thinks before it answers (default: auto)"),
        default="auto", check=c.one_of("auto", "on", "off"))
    reasoning_budget: int | None = option(
        Flag("chat", "--reasoning-budget", v.at_least(-1), "N",
             "the most tokens of reasoning (default, or -1: no limit)", "LLAMA_ARG_THINK_BUDGET",
             auto=(-1,)),
        check=c.whole(-1, 2**31))
    reasoning_format: str = option(
        Flag("chat", "--reasoning-format", v.one_of(*_REASONING_FORMATS), "FORMAT",
             "auto: reasoning in its own field; none: in the answer's text", "LLAMA_ARG_THINK"),
        default="auto", check=c.one_of(*_REASONING_FORMATS))
    preserve_thinking: bool | None = option(
        Flag("chat", "--preserve-thinking --reasoning-preserve", v.switch, None,
             "keep earlier turns' reasoning in the prompt "
             "(default; --no-preserve-thinking drops it)"))
    chat_template_kwargs: Mapping[str, Any] | None = option(
        Flag("chat", "--chat-template-kwargs", v.json_object, "JSON",
             "variables for the chat template"))
    chat_template_file: str | None = option(
        Flag("chat", "--chat-template-file", v.text, "FILE",
             "a Jinja template to use instead of the model's"))


@dataclass(frozen=True)
class Options:
    """What the user asked for. The planner turns it into a `Plan`."""

    model: str = option(
        Flag("model", "-m --model", v.required, "MODEL",
             "a GGUF file, a safetensors folder, owner/repo:QUANT, or demo"),
        Flag("model", "-hf -hfr --hf-repo", v.required, "REPO", "the same as -m"),
        default="")
    alias: str | None = option(
        Flag("server", "-a --alias", v.text, "NAME",
             "the model's name in the API (default: the name in its file)"))
    vision: VisionOptions = VisionOptions()
    fit: FitOptions = FitOptions()
    hardware: HardwareOptions = HardwareOptions()
    speculation: SpeculationOptions = SpeculationOptions()
    media: MediaOptions = MediaOptions()
    rope: RopeOptions = RopeOptions()
    disk_cache: DiskCacheOptions = DiskCacheOptions()
    requests: RequestOptions = RequestOptions()
    chat: ChatOptions = ChatOptions()

    @classmethod
    def of(cls, model: str = "", **values: Any) -> Self:
        return cls(model).with_values(**values)

    def with_values(self, **values: Any) -> Self:
        """By each option's own name, whichever group it is in."""
        changes: dict[str, Any] = {}
        for name, value in values.items():
            if group := _GROUP_OF[name]:
                value = replace(changes.get(group, getattr(self, group)), **{name: value})
            changes[group or name] = value
        return replace(self, **changes)

    def values(self) -> dict[str, Any]:
        return {
            name: getattr(getattr(self, group) if group else self, name)
            for name, group in _GROUP_OF.items()
        }

    def validate(self) -> None:
        """Raises SettingsError, naming the flag. It needs no model."""
        for name, value in self.values().items():
            about = FIELDS[name].metadata
            if value is not None and about["check"] and (problem := about["check"](value)):
                raise SettingsError(f"{about['flags'][0].label} {problem}.")
        least, most = self.vision.image_min_tokens, self.vision.image_max_tokens
        if least and most and least > most:
            raise SettingsError(
                f"--image-min-tokens {least} is more than --image-max-tokens {most}."
            )

# fmt: on

_DECLARED: list[tuple[str, Field[Any]]] = [
    ("" if outer.metadata else outer.name, inner)
    for outer in fields(Options)
    for inner in ([outer] if outer.metadata else fields(getattr(Options, outer.name)))
]
_GROUP_OF = {each.name: group for group, each in _DECLARED}
FIELDS = {each.name: each for _, each in _DECLARED}
