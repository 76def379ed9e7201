"""Every flag, in one table that parsing, help, import and export all read.

Names are llama-server's. To build a flag that is declined today, move its name here.
"""

from pintpot.cli.flags import translate
from pintpot.cli.flags import values as v
from pintpot.cli.flags.declined_llama import LLAMA
from pintpot.cli.flags.declined_vllm import VLLM
from pintpot.cli.flags.flag import Flag

# fmt: off
OWN = (
    Flag("model", "model", "-m --model", v.text, "MODEL",
         "a GGUF file, a safetensors folder, owner/repo:QUANT, or demo"),
    Flag("model", "model", "-hf -hfr --hf-repo", v.text, "REPO", "the same as -m"),
    Flag("model", "ctx_size", "-c --ctx-size", v.tokens, "N",
         "tokens that one request can use, from a shared pool (default: the most that fits)",
         auto=(0, -1)),
    Flag("model", "prefer", "--prefer", v.one_of("context", "quality", "speed"), "WHAT",
         "what to keep first when memory is short: context (default), quality or speed"),
    Flag("model", "config", "--config", v.text, "FILE",
         "a TOML file of settings; variables and flags beat it", "PINTPOT_CONFIG"),

    Flag("server", "host", "--host", v.text, "ADDRESS",
         "where to listen (default: 127.0.0.1, which only this machine can reach)"),
    Flag("server", "port", "--port", v.whole, "PORT", "(default: 8080; 0: any free one)"),
    Flag("server", "alias", "-a --alias", v.text, "NAME",
         "the model's name in the API (default: the name in its file)"),
    Flag("server", "api_key", "--api-key", v.text, "KEY...",
         "clients must send one of these", "LLAMA_API_KEY"),
    Flag("server", "api_key_file", "--api-key-file", v.text, "FILE", "the same, with a key a line"),
    Flag("server", "allowed_hosts", "--allowed-hosts", v.text, "NAME,NAME",
         "more names that clients may call this server by (*: any)"),
    Flag("server", "cors_origins", "--cors-origins", v.text, "URL,URL",
         "web pages that may call this server (*: any)"),
    Flag("server", "max_queue", "--max-queue", v.at_least(0), "N",
         "requests that may wait; more get 429 (default: 64)"),
    Flag("server", "webui", "--no-webui --no-ui", v.negated, None, "serve no page at /"),
    Flag("server", "verbose", "-v --verbose --log-verbose", v.switch, None,
         "log each request, and how much of its prompt was reused"),

    Flag("prompt", "prompt", "-p --prompt", str, "TEXT",
         "what to ask (default: standard input if it is piped, else a chat)"),

    Flag("fit", "cache_type_k", "-ctk --cache-type-k", str.lower, "TYPE",
         "how keys are stored: f16 or q8_0", auto=("auto",)),
    Flag("fit", "cache_type_v", "-ctv --cache-type-v", str.lower, "TYPE",
         "how values are stored: f16 or q8_0", auto=("auto",)),
    Flag("fit", "parallel", "-np --parallel", v.whole, "N",
         "requests that run at once", "LLAMA_ARG_N_PARALLEL", auto=(0, -1)),
    Flag("fit", "ubatch_size", "-ub --ubatch-size", v.whole, "N",
         "prompt tokens read in one step", "LLAMA_ARG_UBATCH"),
    Flag("fit", "batch_size", "-b --batch-size", v.at_least(1), "N",
         "an upper limit on -ub", "LLAMA_ARG_BATCH"),
    Flag("fit", "threads", "-t --threads", v.whole, "N", "CPU threads", auto=(0, -1)),
    Flag("fit", "vram", "--vram", v.memories, "SIZE,SIZE",
         "each card's memory, as in 24GiB: a cap, or a card to plan for"),
    Flag("fit", "ram", "--ram", v.memory, "SIZE", "the same for RAM"),
    Flag("fit", "gpu", "--gpu", v.names, "NAME,NAME", 'cards to plan for, as in "RTX 3090"'),
    Flag("fit", "gpu_memory_utilization", "--gpu-memory-utilization --device-memory-utilization",
         v.number, "X", "the most to take of each card, up to 1"),

    Flag("placement", "device", "-dev --device", str.lower, "DEVICE",
         "auto, cpu, cuda, or cards as in CUDA0,CUDA2; for checking, interpret or reference"),
    Flag("placement", "n_gpu_layers", "-ngl --n-gpu-layers --gpu-layers", v.layers, "N",
         "layers on the cards, or all", auto=(-1,)),
    Flag("placement", "n_cpu_moe", "-ncmoe --n-cpu-moe", v.at_least(0), "N",
         "keep the experts of the first N layers in RAM"),
    Flag("placement", "cpu_moe", "-cmoe --cpu-moe", v.switch, None, "keep every expert in RAM"),
    Flag("placement", "expert_cache", "--expert-cache", v.mebibytes, "MIB",
         "VRAM for copies of the experts in RAM", auto=(-1,)),
    Flag("placement", "tensor_split", "-ts --tensor-split", v.shares, "N,N",
         "each card's share of the layers"),
    Flag("placement", "split_mode", "-sm --split-mode",
         v.one_of("layer", "none", "row", "tensor", "graph", "attn"), "MODE",
         "layer (default), or none to use one card"),
    Flag("placement", "main_gpu", "-mg --main-gpu", v.at_least(0), "N", "that card (default: 0)"),
    Flag("placement", "mmap", "--no-mmap", v.negated, None,
         "read the weights into memory instead of mapping the file"),
    Flag("placement", "mlock", "--mlock", v.switch, None, "keep the weights from being paged out"),
    Flag("placement", "mmproj", "-mm --mmproj", v.text, "FILE", "a vision tower to leave room for"),
    Flag("placement", "no_mmproj_offload", "--no-mmproj-offload", v.switch, None,
         "leave that room in RAM"),

    Flag("cache", "cache_ram", "-cram --cache-ram", v.mebibytes, "MIB",
         "RAM for prompts that later requests may reuse", auto=(-1,)),
    Flag("cache", "slot_save_path", "--slot-save-path", v.text, "FOLDER",
         "keep them on disk too, over restarts"),
    Flag("cache", "cache_disk", "--cache-disk", v.mebibytes, "MIB",
         "the most to keep there", auto=(-1,)),
    Flag("cache", "context_shift", "--context-shift", translate.switch_or_auto, "[on|off]",
         "when the context is full, drop old tokens and go on"),
    Flag("cache", "keep", "--keep", v.at_least(-1), "N",
         "tokens at the start that are never dropped (default: the system block; -1: the prompt)"),

    Flag("chat", "reasoning", "-rea --reasoning", v.on_off_auto, "[on|off|auto]",
         "whether the model thinks before it answers (default: auto)"),
    Flag("chat", "reasoning_budget", "--reasoning-budget", v.at_least(-1), "N",
         "the most tokens of thought (default, or -1: no limit)", "LLAMA_ARG_THINK_BUDGET",
         auto=(-1,)),
    Flag("chat", "reasoning_format", "--reasoning-format",
         v.one_of("auto", "deepseek", "deepseek-legacy", "none"), "FORMAT",
         "auto: thought in a field of its own; none: in the answer's text", "LLAMA_ARG_THINK"),
    Flag("chat", "preserve_thinking", "--preserve-thinking --reasoning-preserve", v.switch, None,
         "keep earlier turns' thought in the prompt (default; --no-preserve-thinking drops it)"),
    Flag("chat", "chat_template_kwargs", "--chat-template-kwargs", v.json_object, "JSON",
         "variables for the chat template"),
    Flag("chat", "chat_template_file", "--chat-template-file", v.text, "FILE",
         "a Jinja template to use instead of the model's"),
    Flag("chat", "n_predict", "-n --n-predict --predict", v.at_least(-2), "N",
         "the most tokens in an answer, thought included (default, or -1: no limit)",
         auto=(-1, -2)),

    Flag("sampling", "temperature", "--temp --temperature", v.number, "X",
         "0 always takes the likeliest token"),
    Flag("sampling", "top_k", "--top-k", v.whole, "N", "keep the N likeliest tokens (0: all)"),
    Flag("sampling", "top_p", "--top-p", v.number, "X",
         "keep the likeliest tokens that add up to X (1: all)"),
    Flag("sampling", "min_p", "--min-p", v.number, "X",
         "keep tokens at least X times as likely as the best (0: all)"),
    Flag("sampling", "presence_penalty", "--presence-penalty", v.number, "X",
         "taken once from the logit of each recent token (0: off)"),
    Flag("sampling", "frequency_penalty", "--frequency-penalty", v.number, "X",
         "taken from a token's logit for each recent use (0: off)"),
    Flag("sampling", "repeat_penalty", "--repeat-penalty", v.number, "X",
         "scales down the logit of each recent token (1: off)"),
    Flag("sampling", "repeat_last_n", "--repeat-last-n", v.whole, "N",
         "how many tokens count as recent (default: 64; -1: all)"),
    Flag("sampling", "logit_bias", "-l --logit-bias", v.token_bias, "ID+X",
         "add X to a token's logit; ID-inf bans it"),
    Flag("sampling", "seed", "-s --seed", v.whole, "N",
         "makes sampling repeatable (default, or -1: random)"),
)

FROM_LLAMA = (
    Flag("model", "hf_file", "-hff --hf-file", v.text, "FILE"),
    Flag("model", "hf_token", "-hft --hf-token", v.text, "TOKEN"),
    Flag("model", "offline", "--offline", v.switch, None),
    Flag("model", "model", "-mu --model-url", translate.model_url, "URL"),
    Flag("model", "ctx_size", "--kv-unified-per-slot", v.tokens, "N"),
    Flag("server", "webui", "--webui --ui", translate.page, "[PAGE]"),
    Flag("fit", "", "-ct --cache-type", translate.both_cache_types, "TYPE"),
    Flag("fit", "", "-fa --flash-attn", translate.flash_attention, "[on|off|auto]"),
    Flag("placement", "override_tensor", "-ot --override-tensor", v.text, "PATTERN=PLACE"),
    Flag("placement", "expert_cache", "--moe-cache --moe-cache-mib", translate.moe_cache, "MIB"),
    Flag("placement", "", "-lm --load-mode", translate.load_mode, "MODE"),
    Flag("placement", "no_mmproj", "--no-mmproj --no-mmproj-auto --language-model-only",
         v.switch, None),
    Flag("cache", "context_shift", "--no-context-shift", v.negated, None),
    Flag("chat", "reasoning", "--reasoning-effort", translate.reasoning_effort, "LEVEL"),
)

FROM_VLLM = (
    Flag("model", "ctx_size", "--max-model-len", v.tokens, "N"),
    Flag("model", "download_dir", "--download-dir", v.text, "FOLDER"),
    Flag("server", "alias", "--served-model-name", translate.first_name, "NAME..."),
    Flag("server", "cors_origins", "--allowed-origins", translate.origins, "JSON"),
    Flag("server", "max_queue", "--max-num-queued-reqs", v.at_least(0), "N"),
    Flag("server", "verbose", "--enable-log-requests", v.switch, None),
    Flag("fit", "parallel", "--max-num-seqs", v.whole, "N"),
    Flag("fit", "batch_size", "--max-num-batched-tokens", v.tokens, "N"),
    Flag("fit", "", "--kv-cache-dtype", translate.both_cache_types, "TYPE"),
    Flag("placement", "device", "--device-ids", translate.card_numbers, "N..."),
    Flag("cache", "cache_ram", "--kv-offloading-size", translate.gibibytes, "GIB"),
    Flag("chat", "chat_template_kwargs", "--default-chat-template-kwargs", v.json_object, "JSON"),
    Flag("chat", "chat_template_file", "--chat-template", translate.chat_template, "FILE"),
    Flag("sampling", "", "--override-generation-config", translate.generation_config, "JSON"),
)
# fmt: on

BORROWED = FROM_LLAMA + FROM_VLLM
DECLINED = LLAMA + VLLM
FLAGS = (*OWN, *BORROWED, *(flag for entry in DECLINED for flag in entry.flags()))

BY_KEY = {flag.key: flag for flag in reversed(OWN + BORROWED) if flag.key}
"""The flag that each key is written with."""

VLLM_NAMES = {flag.key: flag.long_name for flag in FROM_VLLM} | {
    key: BY_KEY[key].long_name for key in ("host", "port", "seed", "gpu_memory_utilization")
}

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
}
"""Variables whose names do not follow from their flags'."""
