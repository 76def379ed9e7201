"""The flags of llama.cpp, ik_llama.cpp and the TurboQuant forks that set nothing, and why."""

from pintpot.options.flag import NOT_NEEDED, REFUSED, UNSUPPORTED, Declined

# fmt: off
LLAMA = (
    Declined(UNSUPPORTED,
        "pintpot drafts from the MTP layer and from n-grams, with no second model",
        switches="--spec-draft-cpu-moe -cmoed --cpu-moe-draft --spec-dflash-default "
        "--spec-dspark-gpu-assist",
        options="--spec-draft-hf -hfd -hfrd --hf-repo-draft --spec-draft-override-tensor -otd "
        "--override-tensor-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed "
        "--n-cpu-moe-draft -draft --draft-params "
        "--output-draft --draft-output --draft-output-file --dflash-max-slots --spec-synth-len "
        "--spec-synth-rates",
        lists="--spec-replace --spec-draft-replace"),
    Declined(NOT_NEEDED, "the MTP layer shares the model's threads, device, context and KV types",
        switches="--spec-draft-backend-sampling",
        options="--spec-draft-threads -td --threads-draft "
        "--spec-draft-threads-batch -tbd --threads-batch-draft --spec-draft-cpu-mask -Cd "
        "--cpu-mask-draft --spec-draft-cpu-range -Crd --cpu-range-draft --spec-draft-cpu-strict "
        "--cpu-strict-draft --spec-draft-prio --prio-draft --spec-draft-poll --poll-draft "
        "--spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft --spec-draft-cpu-strict-batch "
        "--cpu-strict-batch-draft --spec-draft-prio-batch --prio-batch-draft "
        "--spec-draft-poll-batch --poll-batch-draft --spec-draft-type-k -ctkd "
        "--cache-type-k-draft --spec-draft-type-v -ctvd --cache-type-v-draft "
        "--spec-draft-n-ubatch --spec-draft-device -devd --device-draft --spec-draft-ngl -ngld "
        "--gpu-layers-draft --n-gpu-layers-draft -cd --ctx-size-draft --spec-draft-ctx-size "
        "-mtprot --mtp-requantize-output-tensor"),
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
        "--cache-ram-similarity -cram-n-min --cache-ram-n-min -cpent "
        "--checkpoint-every-n-tokens"),
    Declined(NOT_NEEDED, "`pintpot serve` keeps prompts on disk; see --slot-save-path",
        switches="--prompt-cache-all --prompt-cache-ro",
        options="--prompt-cache"),
    Declined(NOT_NEEDED, "/metrics and /props can always be read",
        switches="--metrics --props"),
    Declined(NOT_NEEDED, "pintpot fuses, packs and schedules its own kernels",
        switches="-bs --backend-sampling --op-offload -fidx --fused-indexer-topk "
        "-no-fmoe -ger --grouped-expert-routing -no-fug --no-fused-up-gate -no-mmad "
        "--no-fused-mul-multiadd -rcache --rope-cache -gr --graph-reuse -no-gr "
        "-mqkv --merge-qkv -muge --merge-up-gate-experts -smgs "
        "--split-mode-graph-scheduling -sas --scheduler-async -smf16 --split-mode-f16 -smf32 "
        "--split-mode-f32 -no-ooae --no-fused-gdn -fmoe --fused-moe -ooae "
        "--offload-only-active-experts --no-host",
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
    Declined(UNSUPPORTED, "pintpot runs the model as its file has it; merge changes into the file",
        switches="--lora-init-without-apply",
        options="-ser --smart-expert-reduction",
        lists="--control-vector-layer-range"),
    Declined(REFUSED, "pintpot runs the model as its file has it; merge changes into the file",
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
    Declined(UNSUPPORTED, "one pintpot serves one model; `pintpot import` reads presets",
        switches="--models-autoload",
        options="--tags --models-dir --models-preset --models-max --models-memory-margin "
        "--sleep-idle-seconds"),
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
