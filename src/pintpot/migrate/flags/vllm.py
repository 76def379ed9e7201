"""The flags of `vllm serve` that are not also pintpot's."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pintpot.migrate.flags.llama_cpp import NO_ADAPTERS, NO_DRAFT_MODEL, both_cache_types, spec_type
from pintpot.options import values as v
from pintpot.options.command_flags import OWN
from pintpot.options.flag import NOT_NEEDED, REFUSED, UNSUPPORTED, Declined, Flag, FlagResult

PIXELS_PER_TOKEN = 32 * 32  # of Qwen3.6's vision encoder, after it merges its patches

# For each key of a flag's JSON, the setting that it gives.
_SAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_RENAMED = {"repetition_penalty": "repeat_penalty", "max_new_tokens": "n_predict"}
GENERATION_KEYS = {name: name for name in _SAME} | _RENAMED
ROPE_KEYS = {
    "factor": "rope_scale",
    "rope_theta": "rope_freq_base",
    "original_max_position_embeddings": "yarn_orig_ctx",
} | {name: f"yarn_{name}" for name in ("beta_fast", "beta_slow", "attn_factor")}
# The model's own values, which its makers' example repeats.
_REPEATED = ("mrope_interleaved", "mrope_section", "partial_rotary_factor")


def _read_keys(config: Mapping[str, Any], keys: Mapping[str, str]) -> FlagResult:
    """Each value is read as the setting's own flag reads it."""
    readers = {flag.key: flag.read for flag in OWN}
    found = {key: readers[key](str(config[name])) for name, key in keys.items() if name in config}
    unknown = ", ".join(name for name in config if name not in keys)
    return FlagResult(found, unknown and f"{UNSUPPORTED}: {unknown}")


def _flattened(text: str, *sections: str) -> dict[str, Any]:
    config = v.json_object(text)
    for name in sections:
        if isinstance(config.get(name), dict):
            config |= config.pop(name)
    return config


def _generation_config(text: str) -> FlagResult:
    return _read_keys(v.json_object(text), GENERATION_KEYS)


def _processor_kwargs(text: str) -> FlagResult:
    least, most = "image_min_tokens", "image_max_tokens"
    keys = {"min_pixels": least, "shortest_edge": least, "max_pixels": most, "longest_edge": most}
    pixels, note = _read_keys(_flattened(text, "size"), keys)
    tokens = {key: max(v.at_least(1)(str(x)) // PIXELS_PER_TOKEN, 1) for key, x in pixels.items()}
    return FlagResult(tokens, note)


def rope_scaling(text: str) -> str | FlagResult | Declined:
    """vLLM takes JSON here."""
    is_json = text.lstrip().startswith("{")
    return _rope(v.json_object(text)) if is_json else v.one_of("none", "linear", "yarn")(text)


def _hf_overrides(text: str) -> FlagResult | Declined:
    config = _flattened(text, "text_config", "rope_parameters", "rope_scaling")
    config.pop("max_position_embeddings", None)  # -c alone sets the length
    if others := sorted(config.keys() - {*ROPE_KEYS, *_REPEATED, "rope_type", "type"}):
        return Declined(REFUSED, f"pintpot cannot change the model's {', '.join(others)}")
    return _rope(config)


def _rope(config: dict[str, Any]) -> FlagResult | Declined:
    kind = config.pop("rope_type", config.pop("type", None))
    found, note = _read_keys({k: x for k, x in config.items() if k not in _REPEATED}, ROPE_KEYS)
    if kind in ("yarn", "linear", "default"):
        found = {"rope_scaling": "none" if kind == "default" else kind, **found}
    elif kind is not None:
        return Declined(UNSUPPORTED, "RoPE can be scaled by yarn or linear only")
    return FlagResult(found, note)


def _speculative_config(text: str) -> FlagResult | Declined:
    config = v.json_object(text)
    if "method" not in config and config.get("model", "[ngram]") not in ("ngram", "[ngram]"):
        return Declined(UNSUPPORTED, NO_DRAFT_MODEL)
    method = config.pop("method", config.pop("model", None))
    found, note = FlagResult({}) if method is None else spec_type(str(method))
    if "num_speculative_tokens" in config:
        most = v.at_least(0)(str(config.pop("num_speculative_tokens")))
        found = {**found, "spec_draft_n_max": most}
    others = ", ".join(sorted(config))
    return FlagResult(found, note or (others and f"{NOT_NEEDED}: {others}: pintpot tunes drafting"))


def _limit_per_prompt(text: str) -> bool | Declined:
    if re.search(r"image\W{0,4}[:=]\s*(\{\W*count\W+)?0\b", text):
        return True
    return Declined(NOT_NEEDED, "a prompt may hold as many images as fit in the context")


def _revision(text: str) -> Declined:
    if text == "main":
        return Declined(NOT_NEEDED, "pintpot takes the main branch")
    return Declined(REFUSED, "pintpot takes the main branch; download that one and give its folder")


def _chat_template(text: str) -> str | Declined:
    """vLLM takes a file here, and llama-server a name or the template itself."""
    if "{" not in text and re.search(r"[/\\.]", text):
        return v.text(text)
    return Declined(UNSUPPORTED, "the model's own template is used; see --chat-template-file")


def _origins(text: str) -> str:
    try:
        return ",".join(json.loads(text)) if text.startswith('["') else text
    except (ValueError, TypeError, RecursionError):
        raise v.WrongValueError('a list such as ["https://chat.example.com"]') from None


def _first_name(text: str) -> FlagResult:
    first, _, others = text.partition(",")
    note = others and f"only {first} is listed, but any name is answered"
    return FlagResult({"alias": first}, note)


def _gpu_numbers(text: str) -> str:
    return ",".join(f"cuda{v.at_least(0)(part)}" for part in text.split(","))


VARIABLES = {"VLLM_API_KEY": "--api-key"}

# fmt: off
HONOURED = (
    Flag("model", "--max-model-len", v.tokens, "N", key="ctx_size"),
    Flag("model", "--revision --tokenizer-revision", _revision, "NAME"),
    Flag("model", "--download-dir", v.text, "FOLDER", key="download_dir"),
    Flag("server", "--served-model-name", _first_name, "NAME...", key="alias"),
    Flag("server", "--allowed-origins", _origins, "JSON", key="cors_origins"),
    Flag("server", "--max-num-queued-reqs", v.at_least(0), "N", key="max_queue"),
    Flag("server", "--enable-log-requests", v.switch, None, key="verbose"),
    Flag("fit", "--max-num-seqs", v.whole, "N", key="parallel"),
    Flag("fit", "--max-num-batched-tokens", v.tokens, "N", key="batch_size"),
    Flag("fit", "--kv-cache-dtype", both_cache_types, "TYPE"),
    Flag("placement", "--device-ids", _gpu_numbers, "N...", key="device"),
    Flag("speculation", "-sc --speculative-config", _speculative_config, "JSON"),
    Flag("speculation", "--spec-method", spec_type, "TYPE", key="spec_type"),
    Flag("speculation", "--spec-tokens --num-speculative-tokens",
         v.at_least(0), "N", key="spec_draft_n_max"),
    Flag("images", "--limit-mm-per-prompt", _limit_per_prompt, "JSON", key="no_mmproj"),
    Flag("images", "--mm-processor-kwargs", _processor_kwargs, "JSON"),
    Flag("rope", "--hf-overrides", _hf_overrides, "JSON"),
    Flag("cache", "--kv-offloading-size", lambda x: v.size(x) // 2**20, "GIB", key="cache_ram"),
    Flag("chat", "--default-chat-template-kwargs", v.json_object, "JSON",
         key="chat_template_kwargs"),
    Flag("chat", "--chat-template", _chat_template, "FILE", key="chat_template_file"),
    Flag("sampling", "--override-generation-config", _generation_config, "JSON"),
)

DECLINED = (
    Declined(UNSUPPORTED, NO_DRAFT_MODEL,
        options="--spec-model --speculative-model"),
    Declined(NOT_NEEDED, "each answer's timings say how many drafts were accepted",
        options="--per-request-spec-decode-metrics"),
    Declined(UNSUPPORTED, "pintpot reads still images, and runs the vision encoder on them itself",
        switches="--enable-mm-embeds --mm-encoder-only --trust-request-mm-kwargs",
        options="--media-io-kwargs --video-pruning-rate --video-pruning-method "
        "--ec-events-config --ec-transfer-config --ec-manager-config"),
    Declined(NOT_NEEDED, "the plan has room for the vision encoder, and an image is encoded once",
        switches="--interleave-mm-strings --skip-mm-profiling --mm-device-do-normalize "
        "--disable-chunked-mm-input --disable-mm-preprocessor-cache",
        options="--mm-processor-cache-gb --mm-processor-cache-type "
        "--mm-hasher-algorithm --mm-shm-cache-max-object-size-mb --mm-shm-cache-buffer-name "
        "--mm-encoder-tp-mode --mm-encoder-attn-backend --mm-encoder-attn-dtype "
        "--mm-encoder-fp8-scale-path --mm-encoder-fp8-scale-save-path "
        "--mm-encoder-fp8-scale-save-margin --mm-tensor-ipc --mm-processor-device "
        "--mm-ipc-gpu-memory-gb --encoder-cache-size --mm-tensor-refs-config"),
    Declined(NOT_NEEDED, "reasoning and tool calls are always parsed, in the model's own format",
        switches="--enable-auto-tool-choice --enable-reasoning",
        options="--reasoning-parser --reasoning-parser-plugin --tool-call-parser "
        "--tool-parser-plugin"),
    Declined(NOT_NEEDED, "prompts are always cached, with snapshots placed for you",
        switches="--enable-mamba-shared-prefix-checkpoint",
        options="--prefix-caching-hash-algo --prefix-cache-retention-interval "
        "--mamba-block-size --prefix-match-unit --mamba-cache-mode"),
    Declined(UNSUPPORTED, NO_ADAPTERS,
        switches="--enable-lora --enable-tower-connector-lora --fully-sharded-loras "
        "--enable-lora-embedding-modules --specialize-active-lora "
        "--enable-mixed-moe-lora-format --enable-moe-shared-loras",
        options="--max-loras --max-lora-rank --max-expert-lora-rank "
        "--lora-split-k-reduction --lora-dtype --max-cpu-loras --max-lora-cls-labels",
        lists="--lora-target-modules"),
    Declined(REFUSED, NO_ADAPTERS,
        options="--model-class-overrides --default-mm-loras",
        lists="--lora-modules --masked-token-ids --logits-processors"),
    Declined(UNSUPPORTED,
        "pintpot runs on one machine; `pintpot export vllm` writes a command for more",
        switches="--data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe "
        "--data-parallel-multi-port-external-lb -dpm --enable-elastic-ep "
        "--enable-fault-tolerance --enable-scale-out --headless",
        options="--master-addr --master-port --node-rank --data-parallel-size -dp "
        "--data-parallel-rank -dpn --data-parallel-start-rank -dpr --data-parallel-size-local "
        "-dpl --data-parallel-address -dpa --data-parallel-rpc-port -dpp "
        "--data-parallel-coordinator-startup-timeout-seconds --data-parallel-backend -dpb "
        "--elastic-ep-max-dp-size --dp-sync-interval --fault-tolerance-config "
        "--kv-transfer-config --weight-transfer-config --data-parallel-supervisor-port "
        "--dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s "
        "--dp-supervisor-probe-failure-threshold --headless-client-handshake-address"),
    Declined(NOT_NEEDED,
        "layers are spread over the GPUs as they fit; --tensor-split sets the shares",
        switches="--enable-nccl-comm-suspend --dcp-q-replicate --enable-hc-sp "
        "--enable-expert-parallel -ep --enable-batch-sharded-sampling --enable-ep-weight-filter "
        "--enable-dbo --disable-nccl-for-dp-synchronization --enable-eplb "
        "--ray-workers-use-nsight --disable-custom-all-reduce",
        options="--distributed-executor-backend --pipeline-parallel-size -pp "
        "--distributed-timeout-seconds --cpu-distributed-timeout-seconds --tensor-parallel-size "
        "-tp --decode-context-parallel-size -dcp --dcp-comm-backend "
        "--dcp-kv-cache-interleave-size --cp-kv-cache-interleave-size "
        "--prefill-context-parallel-size -pcp --all2all-backend --dbo-decode-token-threshold "
        "--dbo-prefill-token-threshold --dbo-schedule --eplb-config --expert-placement-strategy "
        "--max-parallel-loading-workers --worker-cls --worker-extension-cls "
        "--pp-microbatch-min-tokens"),
    Declined(NOT_NEEDED,
        "the plan sizes the cache, and moves experts to RAM if it must; see `pintpot plan`",
        switches="--sleep-mode-offload-cudagraph --enable-extensible-kv-cache "
        "--disable-hybrid-kv-cache-manager --calculate-kv-scales",
        options="--block-size --kv-cache-memory-bytes --num-gpu-blocks-override "
        "--kv-offloading-backend --offload-backend --cpu-offload-gb --offload-group-size "
        "--offload-num-in-group --offload-prefetch-step --max-num-inflight-kv-loads "
        "--max-async-kv-loads-per-step --watermark --swap-space",
        lists="--cpu-offload-params --offload-params"),
    Declined(NOT_NEEDED, "prompts are always read in chunks, between the tokens of other requests",
        switches="--long-prefill-token-threshold-adaptive --enable-chunked-prefill "
        "--scheduler-reserve-full-isl --async-scheduling",
        options="--max-num-scheduled-tokens --max-num-active-seqs --max-num-queued-tokens "
        "--long-prefill-token-threshold --scheduling-policy --scheduler-cls "
        "--prefill-schedule-interval --cache-aware-admission-window "
        "--cache-aware-admission-threshold --async-scheduling-depth --stream-interval "
        "--num-scheduler-steps --max-num-partial-prefills --max-long-partial-prefills"),
    Declined(UNSUPPORTED, "pintpot only generates text",
        switches="--enable-prompt-embeds --enable-flash-late-interaction",
        options="--runner --convert --pooler-config --diffusion-config -dc --task"),
    Declined(UNSUPPORTED, "pintpot serves one port, at the root; put a reverse proxy in front",
        switches="--grpc --enable-ssl-refresh",
        options="--grpc-port --root-path"),
    Declined(REFUSED, "pintpot has only --api-key and --ssl-cert-file; use a proxy for more",
        options="--uds --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers",
        lists="--middleware"),
    Declined(NOT_NEEDED, "pintpot adds the CORS headers that the pages in --cors-origins need",
        switches="--allow-credentials",
        lists="--allowed-methods --allowed-headers"),
    Declined(NOT_NEEDED, "/metrics and usage figures are always on, and -v logs each request",
        switches="--use-tqdm-on-load --kv-cache-metrics --cudagraph-metrics "
        "--enable-layerwise-nvtx-tracing --enable-mfu-metrics "
        "--enable-logging-iteration-details --jit-monitor-verbose --disable-log-stats "
        "--aggregate-engine-logging --enable-prompt-tokens-details --enable-per-request-metrics "
        "--enable-server-load-tracking --enable-force-include-usage --enable-log-outputs "
        "--enable-log-deltas --log-error-stack --disable-uvicorn-access-log "
        "--disable-log-requests",
        options="--logging-config --log-level --show-hidden-metrics-for-version "
        "--otlp-traces-endpoint --kv-cache-metrics-sample --custom-histogram-buckets "
        "--jit-monitor-mode --kv-events-config --profiler-config --max-log-len "
        "--uvicorn-log-level --disable-access-log-for-endpoints",
        lists="--collect-detailed-traces"),
    Declined(NOT_NEEDED, "the model's files say how to read it, and no code of theirs is run",
        switches="--trust-remote-code --allow-deprecated-quantization --shuffle-safetensors-files",
        options="--tokenizer --tokenizer-mode --dtype --hf-config-path --quantization -q "
        "--code-revision --quantization-config --config-format --generation-config --model-impl "
        "--load-format --safetensors-load-strategy --safetensors-prefetch-num-threads "
        "--safetensors-prefetch-block-size --model-loader-extra-config --pt-load-map-location "
        "--chat-template-content-format",
        lists="--ignore-patterns"),
    Declined(NOT_NEEDED, "pintpot picks its own kernels, and uses CUDA graphs where they work",
        switches="--enforce-eager --enable-mamba-cache-stochastic-rounding "
        "--kv-sharing-fast-prefill --use-replayssm --enable-flashinfer-autotune --monokernel "
        "--disable-cascade-attn -O0 -O1 -O2 -O3",
        options="--sleep-mode-backend --attention-backend --mamba-backend --mamba-ssu-algorithm "
        "--mamba-prefill-backend --mamba-cache-philox-rounds --mamba-cache-dtype "
        "--mamba-ssm-cache-dtype --replayssm-buffer-len --max-cudagraph-capture-size "
        "--ir-op-priority --moe-backend --linear-backend --sparse-indexer-topk-backend "
        "--compilation-config -cc --attention-config -ac --kernel-config "
        "--structured-outputs-config --optimization-level --performance-mode "
        "--gdn-prefill-backend --kda-prefill-backend --kda-decode-backend "
        "--guided-decoding-backend --max-seq-len-to-capture -O",
        lists="--cudagraph-capture-sizes --cuda-graph-sizes"),
    Declined(NOT_NEEDED, "numactl can place pintpot's threads and memory",
        switches="--numa-bind",
        lists="--numa-bind-nodes --numa-bind-cpus"),
    Declined(UNSUPPORTED, "it sets a part of vLLM that pintpot has no match for",
        switches="--enable-return-routed-experts --return-sampling-mask --use-fp64-gumbel "
        "--enable-trace-replay --disable-sliding-window --skip-tokenizer-init "
        "--enable-sleep-mode --enable-cumem-allocator --checkpoint-prepare-on-startup "
        "--enable-shm-tensor-arena --swa-bounded-replay --fail-on-environ-validation "
        "--trust-request-chat-template --return-tokens-as-token-ids "
        "--exclude-tools-when-tool-choice-none --enable-tokenizer-info-endpoint "
        "--cohere-is-reasoning-model --tokens-only --enable-request-id-headers "
        "--disable-fastapi-docs --enable-offline-docs --disable-frontend-multiprocessing",
        options="--max-logprobs --logprobs-mode --io-processor-plugin --renderer-num-workers "
        "--watermark-config --engram-config --reasoning-config --additional-config "
        "--aux-output-config --watchdog-config --shutdown-timeout --reasoning-effort-map "
        "--response-role --tool-strict-level --tool-server --sse-keep-alive-interval "
        "--cohere-format --anthropic-disabled-thinking-effort --fingerprint-mode "
        "--fingerprint-value --max-tokenize-tokens --h11-max-incomplete-event-size "
        "--h11-max-header-count --api-server-count -asc",
        lists="--sleep-preserve-parameter-names --kv-cache-dtype-skip-layers"),
)
# fmt: on
