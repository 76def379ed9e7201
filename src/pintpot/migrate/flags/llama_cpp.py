"""The flags of llama.cpp, ik_llama.cpp and the TurboQuant forks that are not also pintpot's."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from pintpot.options import values as v
from pintpot.options.flag import NOT_NEEDED, REFUSED, UNSUPPORTED, Declined, Flag, FlagResult

NO_DRAFT_MODEL = "pintpot drafts from the MTP layer and from n-grams, with no second model"
NO_ADAPTERS = "pintpot runs the model as its file has it; merge changes into the file"

_HUB_URL = r"https://(?:hf|huggingface)\.co/([^/]+/[^/]+)/(?:resolve|blob)/main/([^?]+)(?:\?.*)?"
_OTHER_DRAFTERS = (
    "draft|eagle|medusa|mlp|dflash|dspark|lookahead|recycle|custom_class|extract_hidden"
)


def both_cache_types(text: str) -> FlagResult:
    return FlagResult({"cache_type_k": text.lower(), "cache_type_v": text.lower()})


def spec_type(text: str) -> FlagResult:
    """llama-server takes a list of drafters, and ik_llama.cpp options, as in mtp:n_max=4."""
    names, _, options = text.lower().partition(":")
    drafters = {_drafter(name.strip()) for name in names.split(",")}
    found: dict[str, Any] = {}
    if wanted := drafters - {None, "none"} or drafters - {None}:
        found["spec_type"] = wanted.pop() if len(wanted) == 1 else "auto"
    for limit, count in re.findall(r"\bn_(max|min)=([^,]*)", options):
        found[f"spec_draft_n_{limit}"] = v.at_least(0)(count)
    return FlagResult(found, f"{UNSUPPORTED}: {NO_DRAFT_MODEL}" if None in drafters else "")


def _drafter(name: str) -> str | None:
    if name in ("auto", "none"):
        return name
    if "mtp" in name:
        return "mtp"
    if name.startswith(("ngram", "suffix", "copyspec", "[ngram")):
        return "ngram"
    if re.match(_OTHER_DRAFTERS, name):
        return None
    raise v.WrongValueError("auto, none, ngram or mtp")


def draft_model(text: str) -> str | Declined:
    """llama-server takes any kind of draft model here. An MTP layer says so in its path."""
    return v.text(text) if "mtp" in text.lower() else Declined(UNSUPPORTED, NO_DRAFT_MODEL)


def _switch(on: str, off: str) -> Callable[[str], str]:
    return lambda text: on if v.switch(text) else off


def _hub_url(verdict: str, remedy: str) -> Callable[[str], str | Declined]:
    other = Declined(verdict, f"pintpot downloads from Hugging Face only; {remedy}")
    return lambda url: f"{x[1]}:{unquote(x[2])}" if (x := re.fullmatch(_HUB_URL, url)) else other


def _caching(text: str) -> FlagResult | Declined:
    if v.switch(text):
        return Declined(NOT_NEEDED, "prompts are always cached, with snapshots placed for you")
    note = 'nothing is kept on disk; only "cache_prompt": false stops all reuse'
    return FlagResult({"cache_disk": 0}, note)


def _page(text: str) -> bool:
    """ik_llama.cpp names the page to serve."""
    return text.lower() not in (*v.OFF, "none")


def _flash_attention(text: str) -> Declined:
    v.on_off_auto(text)  # or `-fa model.gguf` would swallow a word in silence
    return Declined(NOT_NEEDED, "flash attention is always on")


def _moe_cache(text: str) -> int:
    return v.mebibytes({"on": "-1", "auto": "-1", "off": "0"}.get(text.lower(), text))


def _load_mode(text: str) -> FlagResult:
    mode = v.one_of("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")(text)
    locked = {"mlock": True} if "mlock" in mode else {}
    return FlagResult({"mmap": mode == "auto" or "mmap" in mode, **locked})


def _mmproj_device(text: str) -> bool | Declined:
    on_cpu = text.lower() in ("none", "cpu")
    return on_cpu or Declined(NOT_NEEDED, "the plan chooses the vision encoder's GPU")


def _rope_freq_scale(text: str) -> float:
    if not 1e-6 <= (scale := v.number(text)) <= 1 and scale:
        raise v.WrongValueError("a number above 0 and at most 1, such as 0.25")
    return scale and 1 / scale


def _reasoning_effort(text: str) -> str | Declined:
    remedy = 'send it in a request, or use --chat-template-kwargs {"reasoning_effort": ...}'
    return "off" if text.lower() == "none" else Declined(UNSUPPORTED, remedy)


# Those whose names do not follow from their flags'.
VARIABLES = {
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

# fmt: off
HONOURED = (
    Flag("model", "-hff --hf-file", v.text, "FILE", key="hf_file"),
    Flag("model", "-hft --hf-token", v.text, "TOKEN", key="hf_token"),
    Flag("model", "--offline", v.switch, None, key="offline"),
    Flag("model", "-mu --model-url", _hub_url(REFUSED, "give a file with -m"), "URL", key="model"),
    Flag("model", "--kv-unified-per-slot", v.tokens, "N", key="ctx_size"),
    Flag("prompt", "-bf --binary-file --in-file", v.required, "FILE", key="file"),
    Flag("cache", "--cache-prompt --enable-prefix-caching", _caching, None),
    Flag("server", "--webui --ui", _page, "[PAGE]", key="webui"),
    Flag("fit", "-ct --cache-type", both_cache_types, "TYPE"),
    Flag("fit", "-fa --flash-attn", _flash_attention, "[on|off|auto]"),
    Flag("placement", "-ot --override-tensor", v.text, "PATTERN=PLACE", key="override_tensor"),
    Flag("placement", "--moe-cache --moe-cache-mib", _moe_cache, "MIB", key="expert_cache"),
    Flag("placement", "-lm --load-mode", _load_mode, "MODE"),
    Flag("speculation", "--spec-stage", spec_type, "TYPE", key="spec_type"),
    Flag("speculation", "-mtp --multi-token-prediction", _switch("mtp", "none"), None,
         key="spec_type"),
    Flag("speculation", "-no-mtp", _switch("none", "mtp"), None, key="spec_type"),
    Flag("speculation", "--spec-default", _switch("auto", "none"), None, key="spec_type"),
    Flag("images", "-mmu --mmproj-url", _hub_url(UNSUPPORTED, "see --mmproj"), "URL", key="mmproj"),
    Flag("images", "-mmdev --mmproj-device", _mmproj_device, "DEVICE", key="no_mmproj_offload"),
    Flag("rope", "--rope-freq-scale", _rope_freq_scale, "X", key="rope_scale"),
    Flag("cache", "--no-context-shift", v.negated, None, key="context_shift"),
    Flag("chat", "--reasoning-effort", _reasoning_effort, "LEVEL", key="reasoning"),
)

DECLINED = (
    Declined(UNSUPPORTED, NO_DRAFT_MODEL,
        switches="--spec-draft-cpu-moe -cmoed --cpu-moe-draft --spec-dflash-default "
        "--spec-dspark-gpu-assist",
        options="--spec-draft-hf -hfd -hfrd --hf-repo-draft --spec-draft-override-tensor -otd "
        "--override-tensor-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed "
        "--n-cpu-moe-draft -draft --draft-params --output-draft --draft-output "
        "--draft-output-file --dflash-max-slots --spec-synth-len --spec-synth-rates",
        lists="--spec-replace --spec-draft-replace"),
    Declined(NOT_NEEDED, "the MTP layer shares the model's threads, device, context and KV types",
        switches="--spec-draft-backend-sampling",
        options="--spec-draft-threads -td --threads-draft --spec-draft-threads-batch -tbd "
        "--threads-batch-draft --spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-range "
        "-Crd --cpu-range-draft --spec-draft-cpu-strict --cpu-strict-draft --spec-draft-prio "
        "--prio-draft --spec-draft-poll --poll-draft --spec-draft-cpu-mask-batch -Cbd "
        "--cpu-mask-batch-draft --spec-draft-cpu-strict-batch --cpu-strict-batch-draft "
        "--spec-draft-prio-batch --prio-batch-draft --spec-draft-poll-batch --poll-batch-draft "
        "--spec-draft-type-k -ctkd --cache-type-k-draft --spec-draft-type-v -ctvd "
        "--cache-type-v-draft --spec-draft-n-ubatch --spec-draft-device -devd --device-draft "
        "--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft -cd --ctx-size-draft "
        "--spec-draft-ctx-size -mtprot --mtp-requantize-output-tensor"),
    Declined(NOT_NEEDED, "pintpot tunes its drafts from how many are accepted, and what they cost",
        switches="--spec-autotune",
        options="-lcs --lookup-cache-static -lcd --lookup-cache-dynamic --spec-draft-p-split "
        "--draft-p-split --spec-draft-p-min --draft-p-min --spec-draft-sampling "
        "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match "
        "--spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits "
        "--spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits "
        "--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits "
        "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits -ps --p-split "
        "--suffix-pattern-len --suffix-max-depth --suffix-corpus"),
    Declined(UNSUPPORTED, "a longer context comes from YaRN, which -c switches on",
        options="-gan --grp-attn-n -gaw --grp-attn-w"),
    Declined(UNSUPPORTED, "pintpot reads still images, not sound or video",
        options="--audio --video --video-fps --video-timestamp-interval --video-ffmpeg-dir"),
    Declined(NOT_NEEDED, "images come in requests, or from `pintpot run --image`",
        options="--image"),
    Declined(NOT_NEEDED, "the plan keeps room for the vision encoder, which shares the -t threads",
        switches="--mmproj-gpu-swap",
        options="--mtmd-batch-max-tokens -tm --threads-mtmd --mtmd-kq-type"),
    Declined(NOT_NEEDED, "flash attention is always on",
        switches="-no-fa --no-flash-attn"),
    Declined(NOT_NEEDED, "the model's Jinja template is always used",
        switches="--jinja --peg"),
    Declined(NOT_NEEDED, "pintpot always fits what you leave unset, and keeps what you set",
        options="-fitc --fit-ctx",
        lists="-fit --fit"),
    Declined(NOT_NEEDED,
        "the plan counts every buffer and a margin for the driver; --vram leaves more free",
        options="-fitt --fit-target -mea --max-extra-alloc -amb --attention-max-batch -gfm "
        "--gpu-fit-margin --fit-margin -wgt --worst-graph-tokens"),
    Declined(NOT_NEEDED, "pintpot decides for itself what to warm up",
        switches="--warmup -wb --warmup-batch"),
    Declined(NOT_NEEDED, "tool calls are always parsed, parallel ones too",
        switches="--skip-chat-parsing -ptcall --parallel-tool-calls"),
    Declined(NOT_NEEDED, "requests are always batched, and share one pool of pages",
        switches="-kvu --kv-unified -no-kvu -cb --cont-batching -nocb",
        options="-dt --defrag-thold -ns --sequences"),
    Declined(NOT_NEEDED, "the prefix cache places its own snapshots, within --cache-ram",
        switches="--cache-idle-slots",
        options="-ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step "
        "--cache-reuse -sps --slot-prompt-similarity --spec-ckpt-mode --recurrent-ckpt-mode "
        "--reasoning-tokens -ctx-ckpt -ctx-ckpt-i --ctx-checkpoints-interval -ctx-ckpt-t "
        "--ctx-checkpoints-tolerance -ctx-ckpt-e --ctx-checkpoints-eviction -crs "
        "--cache-ram-similarity -cram-n-min --cache-ram-n-min -cpent --checkpoint-every-n-tokens"),
    Declined(NOT_NEEDED, "`pintpot serve` keeps prompts on disk; see --slot-save-path",
        switches="--prompt-cache-all --prompt-cache-ro",
        options="--prompt-cache"),
    Declined(NOT_NEEDED, "/metrics and /props can always be read",
        switches="--metrics --props"),
    Declined(NOT_NEEDED, "pintpot fuses, packs and schedules its own kernels",
        switches="-bs --backend-sampling --op-offload -fidx --fused-indexer-topk -no-fmoe -ger "
        "--grouped-expert-routing -no-fug --no-fused-up-gate -no-mmad --no-fused-mul-multiadd "
        "-rcache --rope-cache -gr --graph-reuse -no-gr -mqkv --merge-qkv -muge "
        "--merge-up-gate-experts -smgs --split-mode-graph-scheduling -sas --scheduler-async "
        "-smf16 --split-mode-f16 -smf32 --split-mode-f32 -no-ooae --no-fused-gdn -fmoe "
        "--fused-moe -ooae --offload-only-active-experts --no-host",
        options="-cuda --cuda-params -fdn --fused-delta-net -grt --graph-reduce-type -gap "
        "--graph-attn-precision -op --offload-policy"),
    Declined(NOT_NEEDED, "spare VRAM always holds the experts in use; --expert-cache limits it",
        options="--moe-cache-cpu-share --moe-cache-expert-parallel"),
    Declined(NOT_NEEDED, "pintpot chooses how to read the weights in; see --no-mmap and --mlock",
        switches="--defer-experts --prefetch-experts -thp --transparent-huge-pages -dio "
        "--direct-io -ndio",
        options="-lzm --lazy-mode --ple --shard --prefetch-experts-threads"),
    Declined(NOT_NEEDED,
        "every tensor's type and size is checked as the file opens, though not its values",
        switches="--check-tensors -vq --validate-quants"),
    Declined(NOT_NEEDED,
        "one pool of -t threads does all the work; taskset, nice or numactl can place it",
        options="-tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll "
        "-Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch "
        "--poll-batch --numa --threads-http"),
    Declined(NOT_NEEDED, "it tunes a kind of attention that the models pintpot runs do not have",
        switches="--swa-full -dsa --dsa --swa-compress",
        options="-ictk --indexer-cache-type-k -mla --mla-use -dsatk --dsa-top-k"),
    Declined(NOT_NEEDED, "streams are kept alive, and a request has no time limit",
        switches="--send-done",
        options="-to --timeout --sse-ping-interval"),
    Declined(NOT_NEEDED, "pintpot logs to stderr, and -v adds each request",
        switches="--verbose-prompt --perf --show-timings --log-disable --log-jsonl --log-prefix "
        "--log-timestamps -dkvc --dump-kv-cache",
        options="-ptc --print-token-count --log-file --log-prompts-dir --log-colors -lv "
        "--verbosity --log-verbosity -ld --logdir --log-format --minilog"),
    Declined(NOT_NEEDED, "pintpot adds the CORS headers that the pages in --cors-origins need",
        switches="--cors-credentials",
        options="--cors-methods --cors-headers"),
    Declined(NOT_NEEDED, "`pintpot plan` and `pintpot doctor` show the model and the machine",
        switches="-cl --cache-list --list-devices --dry-run"),
    Declined(UNSUPPORTED,
        "each layer keeps its keys, values and dense weights on its own device; see -ngl",
        switches="-kvo --kv-offload -nkvo",
        options="-ncffn --n-cpu-ffn --max-gpu"),
    Declined(UNSUPPORTED, "every layer stores keys as -ctk says, and values as -ctv says",
        options="-ctk-first --cache-type-k-first -ctk-last --cache-type-k-last -ctv-first "
        "--cache-type-v-first -ctv-last --cache-type-v-last --vbr-vram --vbr-entry --vbr-floor "
        "--vbr-budget"),
    Declined(UNSUPPORTED,
        "pintpot samples with penalties, top-k, top-p, min-p and temperature only",
        switches="--adaptive-updt-w-cur --penalize-nl",
        options="--samplers --sampler-seq --sampling-seq --top-nsigma --top-n-sigma "
        "--xtc-probability --xtc-threshold --typical --typical-p --dry-multiplier --dry-base "
        "--dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --adaptive-target "
        "--adaptive-decay --dynatemp-range --dynatemp-exp --mirostat --mirostat-lr "
        "--mirostat-ent --tfs --cfg-negative-prompt --cfg-negative-prompt-file --cfg-scale "
        "--banned-string-file --banned-n --allowlist-unicode-rule --allowlist-pieces "
        "--allowlist-keyword --allowlist-keyword-delay --expiring-logit-bias-file"),
    Declined(UNSUPPORTED, "it can only be asked for in a request",
        switches="--ignore-eos",
        options="-r --reverse-prompt --grammar --grammar-file -j --json-schema -jf "
        "--json-schema-file"),
    Declined(UNSUPPORTED, NO_ADAPTERS,
        switches="--lora-init-without-apply",
        options="-ser --smart-expert-reduction",
        lists="--control-vector-layer-range"),
    Declined(REFUSED, NO_ADAPTERS,
        options="--override-kv -okv --lora --control-vector",
        lists="--lora-scaled --control-vector-scaled"),
    Declined(UNSUPPORTED, "pintpot only generates text",
        switches="--spm-infill --embedding --embeddings --rerank --reranking --infill "
        "--tts-use-guide-tokens",
        options="--pooling --embd-normalize --tts-lang --tts-voice --attention "
        "--embd-output-format --embd-separator -hffv --hf-file-v -hfv -hfrv --hf-repo-v -mv "
        "--model-vocoder"),
    Declined(UNSUPPORTED, "pintpot serves one port, at the root; put a reverse proxy in front",
        switches="--reuse-port --connect",
        options="--path --api-prefix --connect-code"),
    Declined(UNSUPPORTED,
        "with no -m, pintpot serves each model of `pintpot list` in turn; `pintpot import` reads "
        "presets",
        switches="--models-autoload",
        options="--tags --models-dir --models-preset --models-max --models-memory-margin"),
    Declined(UNSUPPORTED,
        "pintpot runs on one machine; `pintpot export llama.cpp` writes a command for more",
        options="--rpc"),
    Declined(UNSUPPORTED, "name the model with -m or -hf",
        switches="--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default "
        "--fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default "
        "--gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default "
        "--vision-gemma-12b-default",
        options="--docker-repo",
        lists="-dr"),
    Declined(UNSUPPORTED, "it belongs to llama-server's own page, tools and routes",
        switches="--ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls "
        "--allow-unauthenticated-tools -ag --agent -no-ag --slots",
        options="--ui-config --webui-config --ui-config-file --webui-config-file --tools "
        "--tools-runtime --mcp-servers-config --mcp-servers-json --sql-save-file "
        "--sqlite-zstd-ext-file"),
    Declined(UNSUPPORTED, "pintpot words its prompts itself; see --chat-template-file",
        switches="-e --escape -sp --special --in-prefix-bos --prefill-assistant",
        options="--in-prefix --in-suffix --reasoning-budget-message -spf"),
    Declined(NOT_NEEDED, "`pintpot run` chats on a terminal, and reads a prompt that is piped in",
        switches="--display-prompt -cnv --conversation -no-cnv -st --single-turn -i "
        "--interactive -if --interactive-first -mli --multiline-input --simple-io",
        options="--server-base",
        lists="-co --color"),
    Declined(NOT_NEEDED, "it is for llama.cpp's other programs",
        switches="--completion-bash --perplexity --all-logits --hellaswag --winogrande "
        "--multiple-choice --kl-divergence -pps --process-output --no-ppl --license",
        options="-o --output --output-file --chunks --save-all-logits --kl-divergence-base "
        "--ppl-stride --ppl-output-type --hellaswag-tasks --winogrande-tasks "
        "--multiple-choice-tasks -npp -ntg -npl --context-file --chunk-size --chunk-separator "
        "--junk --pos -ofreq --output-frequency --save-frequency --output-tensor-name --chunk "
        "--from-chunk --positive-file --negative-file --pca-batch --pca-iter --method "
        "--output-format",
        lists="-nrep --n-repetitions"),
)
# fmt: on
