"""Other servers' flags that pintpot honours. With ours and the declined ones they make `TABLE`."""

from dataclasses import replace

from pintpot.migrate.flags import translate
from pintpot.migrate.flags import translate_features as features
from pintpot.migrate.flags.declined_llama import LLAMA
from pintpot.migrate.flags.declined_vllm import VLLM
from pintpot.options import values as v
from pintpot.options.flag import Flag
from pintpot.options.flags import OWN
from pintpot.options.lookup import FlagTable

# fmt: off
FROM_LLAMA = (
    Flag("model", "-hff --hf-file", v.text, "FILE", key="hf_file"),
    Flag("model", "-hft --hf-token", v.text, "TOKEN", key="hf_token"),
    Flag("model", "--offline", v.switch, None, key="offline"),
    Flag("model", "-mu --model-url", translate.model_url, "URL", key="model"),
    Flag("model", "--kv-unified-per-slot", v.tokens, "N", key="ctx_size"),
    Flag("prompt", "-bf --binary-file --in-file", v.required, "FILE", key="file"),
    Flag("cache", "--cache-prompt --enable-prefix-caching", translate.caching, None),
    Flag("server", "--webui --ui", translate.page, "[PAGE]", key="webui"),
    Flag("fit", "-ct --cache-type", translate.both_cache_types, "TYPE"),
    Flag("fit", "-fa --flash-attn", translate.flash_attention, "[on|off|auto]"),
    Flag("placement", "-ot --override-tensor", v.text, "PATTERN=PLACE", key="override_tensor"),
    Flag("placement", "--moe-cache --moe-cache-mib", translate.moe_cache, "MIB",
         key="expert_cache"),
    Flag("placement", "-lm --load-mode", translate.load_mode, "MODE"),
    Flag("speculation", "--spec-stage", features.spec_type, "TYPE", key="spec_type"),
    Flag("speculation", "-mtp --multi-token-prediction", features.mtp, None, key="spec_type"),
    Flag("speculation", "-no-mtp", features.no_mtp, None, key="spec_type"),
    Flag("speculation", "--spec-default", features.spec_default, None, key="spec_type"),
    Flag("images", "-mmu --mmproj-url", features.mmproj_url, "URL", key="mmproj"),
    Flag("images", "-mmdev --mmproj-device", features.mmproj_device, "DEVICE",
         key="no_mmproj_offload"),
    Flag("rope", "--rope-freq-scale", features.rope_freq_scale, "X", key="rope_scale"),
    Flag("cache", "--no-context-shift", v.negated, None, key="context_shift"),
    Flag("chat", "--reasoning-effort", translate.reasoning_effort, "LEVEL", key="reasoning"),
)

FROM_VLLM = (
    Flag("model", "--max-model-len", v.tokens, "N", key="ctx_size"),
    Flag("model", "--revision --tokenizer-revision", translate.revision, "NAME"),
    Flag("model", "--download-dir", v.text, "FOLDER", key="download_dir"),
    Flag("server", "--served-model-name", translate.first_name, "NAME...", key="alias"),
    Flag("server", "--allowed-origins", translate.origins, "JSON", key="cors_origins"),
    Flag("server", "--max-num-queued-reqs", v.at_least(0), "N", key="max_queue"),
    Flag("server", "--enable-log-requests", v.switch, None, key="verbose"),
    Flag("fit", "--max-num-seqs", v.whole, "N", key="parallel"),
    Flag("fit", "--max-num-batched-tokens", v.tokens, "N", key="batch_size"),
    Flag("fit", "--kv-cache-dtype", translate.both_cache_types, "TYPE"),
    Flag("placement", "--device-ids", translate.gpu_numbers, "N...", key="device"),
    Flag("speculation", "-sc --speculative-config", features.speculative_config, "JSON"),
    Flag("speculation", "--spec-method", features.spec_type, "TYPE", key="spec_type"),
    Flag("speculation", "--spec-tokens --num-speculative-tokens",
         v.at_least(0), "N", key="spec_draft_n_max"),
    Flag("images", "--limit-mm-per-prompt", features.limit_per_prompt, "JSON", key="no_mmproj"),
    Flag("images", "--mm-processor-kwargs", features.processor_kwargs, "JSON"),
    Flag("rope", "--hf-overrides", features.hf_overrides, "JSON"),
    Flag("cache", "--kv-offloading-size", translate.gibibytes, "GIB", key="cache_ram"),
    Flag("chat", "--default-chat-template-kwargs", v.json_object, "JSON",
         key="chat_template_kwargs"),
    Flag("chat", "--chat-template", translate.chat_template, "FILE", key="chat_template_file"),
    Flag("sampling", "--override-generation-config", translate.generation_config, "JSON"),
)
# fmt: on

BORROWED = FROM_LLAMA + FROM_VLLM
DECLINED = LLAMA + VLLM

BY_KEY = {flag.key: flag for flag in reversed(OWN + BORROWED) if flag.key}
"""The flag that each key is written with."""

VLLM_NAMES = (
    {flag.key: flag.long_name for flag in FROM_VLLM if flag.group != "speculation"}
    | {key: BY_KEY[key].long_name for key in ("host", "port", "seed", "gpu_memory_utilization")}
    | {"ssl_cert_file": "--ssl-certfile", "ssl_key_file": "--ssl-keyfile"}
    | {"no_mmproj": "--language-model-only", "media_path": "--allowed-local-media-path"}
)

OTHER_VARIABLES = {
    "LLAMA_ARG_CHECKPOINT_EVERY_NT": "--checkpoint-every-n-tokens",
    "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "LLAMA_ARG_DIO": "--direct-io",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_MODEL_ALIAS": "--alias",
    "LLAMA_ARG_NO_ENDPOINT_SLOTS": "--no-slots",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K": "--cache-type-k-draft",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V": "--cache-type-v-draft",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--hf-repo-draft",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
    "LLAMA_LOG_COLORS": "--log-colors",
    "LLAMA_LOG_FILE": "--log-file",
    "LLAMA_LOG_VERBOSITY": "--log-verbosity",
    "LLAMA_OFFLINE": "--offline",
    "VLLM_API_KEY": "--api-key",
}
"""Variables whose names do not follow from their flags'."""

# Our own flags that other servers write in more ways than we do.
_WIDER = {
    "spec_type": features.spec_type,
    "spec_draft_model": features.draft_model,
    "rope_scaling": features.rope_scaling,
}

TABLE = FlagTable(
    [replace(flag, read=_WIDER.get(flag.key, flag.read)) for flag in OWN],
    BORROWED,
    [flag for entry in DECLINED for flag in entry.flags()],
    OTHER_VARIABLES,
)
"""Every flag that a command takes."""
