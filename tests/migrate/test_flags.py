"""Other servers' flags are honoured or answered, and none passes in silence."""

import re
import subprocess

import pytest

from pintpot.cli import main
from pintpot.cli.flags import sampling_from
from pintpot.migrate.flags import llama_cpp, vllm
from pintpot.migrate.flags.table import DECLINED, TABLE
from pintpot.options import Options
from pintpot.options.flag import REFUSED
from pintpot.options.values import ALL_LAYERS
from pintpot.plan.search import kv_pairs
from tests.oracles.llama_cpp import program


def test_every_flag_and_variable_of_the_real_llama_server_is_known():
    shown = subprocess.run([program("llama-server"), "--help"], capture_output=True, text=True)
    rows = re.findall(r"(?m)^(--?\w[-\w.]*(?:, +-[-\w.]+)*)( \S)?", shown.stdout)
    assert len(rows) > 200
    for names, value in rows:
        for name in names.replace(",", " ").split():
            if name not in ("-h", "--help", "--usage", "--version"):
                found = TABLE.by_name(name)
                assert found, name
                assert found.arity != ("none" if value else "one"), name
    variables = set(re.findall(r"env: (LLAMA_\w+)", shown.stdout))
    variables |= {*llama_cpp.VARIABLES, *vllm.VARIABLES}
    assert [name for name in variables if not TABLE.by_variable(name)] == []


def test_each_declined_flag_is_named_and_takes_its_own_words(parse):
    for entry in (each for each in DECLINED if each.verdict != REFUSED):
        words = entry.switches.split()
        words += [word for name in entry.options.split() for word in (name, "-1")]
        words += [word for name in entry.lists.split() for word in (name, "a", "b")]
        parsed = parse([*words, "-m", "x"])
        assert parsed.options == Options.of("x")
        names = [word for word in words if word not in ("-1", "a", "b")]
        assert parsed.said == f"pintpot: {', '.join(names)}: {entry.verdict}: {entry.reason}.\n"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--fit on", "--fit: not needed"),
        ("--fit", "--fit: not needed"),
        ("--jinja", "--jinja: not needed"),
        ("--no-warmup", "--no-warmup: not needed"),
        ("--merge-qkv", "--merge-qkv: not needed"),
        ("--recurrent-ckpt-mode auto", "--recurrent-ckpt-mode: not needed"),
        ("--parallel-tool-calls", "--parallel-tool-calls: not needed"),
        ("--enable-expert-parallel", "--enable-expert-parallel: not needed"),
        ("--enable-prefix-caching", "--enable-prefix-caching: not needed"),
        ("--spec-type draft-eagle3", "--spec-type: not supported"),
        ("-md small.gguf", "with no second model"),
        ("""-sc '{"model": "a/b", "num_speculative_tokens": 3}'""", "with no second model"),
        ("--speculative-config.prompt_lookup_max 4", "not needed: prompt_lookup_max"),
        ("""--rope-scaling '{"type": "dynamic", "factor": 2}'""", "yarn or linear only"),
        ("""--limit-mm-per-prompt '{"image": 10, "video": 0}'""", "as many images as fit"),
        ("-sm graph", "splitting by layer instead"),
        ("-dev RPC0", "pintpot export llama.cpp"),
        ("-ct vbr", "the plan chooses"),
        ("-ot attn_q=CPU", "'attn_q=CPU': not supported"),
        ("-ot '(.*)*(.*)*x=CPU'", "not supported"),
        ("-ot '[=CPU'", "not supported"),
        ("--chat-template chatml", "--chat-template: not supported"),
        ("-p Hello", "-p: not needed"),
    ],
)
def test_what_sets_nothing_says_so(parse, line, said):
    parsed = parse(f"{line} -m x")
    assert parsed.options == Options.of("x")
    assert said in parsed.said


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-ot exps=CPU", {"n_cpu_moe": ALL_LAYERS}),
        ("-ot .ffn_.*_exps.=CPU", {"n_cpu_moe": ALL_LAYERS}),
        ("-ot '.ffn_(up|down)_exps.=CPU'", {"n_cpu_moe": 27}),
        (r"-ot 'blk\.(2[0-9]|3[0-9])\.ffn_.*_exps=CPU'", {"n_cpu_moe": 20}),
        (r"-ot 'blk\.[0-9]\.ffn.*=CUDA0' -ot exps=CPU", {"n_cpu_moe": 30}),
        (r"-ot 'blk\.[0-9]{1,1}\.ffn.*=CUDA0,exps=CPU'", {"n_cpu_moe": 30}),
        ("--load-mode mlock", {"mmap": False, "mlock": True}),
        ("--mmap --moe-cache off", {"expert_cache": 0}),
        ("--mmproj v --no-mmproj", {"no_mmproj": True}),
        ("""--limit-mm-per-prompt '{"image": 0}'""", {"no_mmproj": True}),
        ("--limit-mm-per-prompt.image 0", {"no_mmproj": True}),
        ("-mmdev none", {"no_mmproj_offload": True}),
        ("""--mm-processor-kwargs '{"max_pixels": 1048576}'""", {"image_max_tokens": 1024}),
        ("--image-max-tokens 32768", {"image_max_tokens": 16384}),
        ("--spec-type draft-mtp --draft-max 3", {"spec_type": "mtp", "spec_draft_n_max": 3}),
        ("--spec-type mtp:n_max=4,p_min=0.0", {"spec_type": "mtp", "spec_draft_n_max": 4}),
        ("--spec-type copyspec,recycle", {"spec_type": "ngram"}),
        ("--spec-type ngram-mod,ngram-map-k", {"spec_type": "ngram"}),
        ("--spec-type ngram-mod,draft-mtp", {"spec_type": "auto"}),
        ("-mtp", {"spec_type": "mtp"}),
        ("-no-mtp", {"spec_type": "none"}),
        ("--speculative-config.method ngram", {"spec_type": "ngram"}),
        ("--speculative-config.num-speculative-tokens 2", {"spec_draft_n_max": 2}),
        (
            """-sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            {"spec_type": "mtp", "spec_draft_n_max": 2},
        ),
        ("--rope-freq-scale 0.25 --yarn-ext-factor -1 --yarn-orig-ctx 0", {"rope_scale": 4}),
        (
            """--hf-overrides '{"text_config": {"rope_parameters": {"mrope_interleaved": true, """
            """"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 99}}}'""",
            {"rope_scaling": "yarn", "rope_scale": 4, "yarn_orig_ctx": 99},
        ),
        ("--reasoning-effort none", {"reasoning": "off"}),
        ("--chat-template fixed.jinja", {"chat_template_file": "fixed.jinja"}),
        ("\u2013ctx-size 9 \u2014ngl 3", {"ctx_size": 9, "n_gpu_layers": 3}),
    ],
)
def test_what_is_said_another_way(parse, line, expected):
    assert parse(f"-m x {line}").options == Options.of("x", **expected)


def test_a_file_on_the_hub(parse):
    assert parse("-hf a/b -hff q.gguf").values.model == "a/b:q.gguf"
    url = "https://huggingface.co/a/b/resolve/main/q.gguf?download=true"
    assert parse(f"-mu {url}").values.model == "a/b:q.gguf"
    assert parse("-hf a/b --offline -hft t").env == {"HF_HUB_OFFLINE": "1", "HF_TOKEN": "t"}


def test_a_vllm_command(parse):
    parsed = parse(
        "a/b --max_model_len=64k --max-num-seqs 2 --kv-cache-dtype fp8 --served-model-name q r "
        "--gpu-memory-utilization 0.9 --max-num-batched-tokens 8192 -tp 2 "
        """--override-generation-config '{"temperature": 0.6, "repetition_penalty": 1}'"""
    )
    assert parsed.options == Options.of(
        "a/b",
        alias="q",
        ctx_size=64000,
        parallel=2,
        cache_type_k="fp8",
        cache_type_v="fp8",
        gpu_memory_utilization=0.9,
        batch_size=8192,
    )
    assert sampling_from(parsed.args) == {"temperature": 0.6, "repeat_penalty": 1}


@pytest.mark.parametrize(
    ("asked", "used"),
    [("f32", "f16"), ("iq4_nl", "q4_0"), ("fp8_e5m2", "fp8"), ("turbo3_tcq", "turbo3")],
)
def test_a_kv_type_that_is_not_built_gives_the_nearest(parse, asked, used):
    parsed = parse(f"-m x -ctv {asked}")
    assert parsed.values.cache_type_v == used
    assert f"-ctv {asked}: not supported: using the nearest, {used}" in parsed.said


def test_a_rotation_is_for_the_q_types(parse):
    parsed = parse("-m x -ctk q4_0 -ctv turbo4 -khad -vhad")
    assert (parsed.values.cache_type_k, parsed.values.k_cache_hadamard) == ("q4_0", True)
    assert parsed.said == "pintpot: -vhad: not needed: turbo4 is always rotated.\n"


def test_an_encoder_on_the_hub_is_no_path(parse, tmp_path):
    (file := tmp_path / "p.toml").write_text('mmproj-url = "https://hf.co/a/b/resolve/main/v.gguf"')
    assert parse(["-m", "x", "--config", str(file)]).values.mmproj == "a/b:v.gguf"


def test_repeats_and_conflicts_are_reported(parse):
    parsed = parse("-m x -np 1 --temp 0.7 --parallel 2 --temp 0.70 -hft abc1 -hft abc2")
    assert parsed.values.parallel == 2
    assert parsed.said.splitlines() == [
        "pintpot: -np 1 conflicts with --parallel 2. The last one wins.",
        "pintpot: --temp 0.70 repeats --temp 0.7.",
        "pintpot: -hft conflicts with -hft. The last one wins.",
    ]


def test_foreign_variables(parse):
    environ = {"LLAMA_ARG_JINJA": "1", "LLAMA_ARG_MMAP": "0", "LLAMA_ARG_CTX_SISE": "9"}
    parsed = parse("-m x", **environ)
    assert parsed.options == Options.of("x", mmap=False)
    assert "LLAMA_ARG_JINJA: not needed" in parsed.said
    assert "LLAMA_ARG_CTX_SISE is unknown. Did you mean LLAMA_ARG_CTX_SIZE?" in parsed.said


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--ctx-sise", "--ctx-size"),
        ("--ctx", "--ctx-size"),
        ("--paralel", "--parallel"),
        ("--ngl", "-ngl"),
        ("-nlg", "-ngl"),
        ("-temp", "--temp"),
        ("--n-cpu-meo", "--n-cpu-moe"),
        ("--max-model-length", "--max-model-len"),
        ("--jinga", "--jinja"),
        ("-c4096", "-c 4096"),
    ],
)
def test_a_misspelt_flag_gets_a_suggestion(parse, typed, meant):
    parsed = parse(f"-m x {typed} 1")
    assert parsed.status == 2
    assert f"unknown: {typed}. Did you mean {meant}? See" in parsed.said


def test_a_space_after_a_backslash(parse):
    assert "backslash" in parse(["-m", "x", " "]).said


@pytest.mark.parametrize(("word", "said"), [("sevre", "Did you mean serve?"), ("-m", "serve -m")])
def test_a_misspelt_or_missing_command(capsys, word, said):
    with pytest.raises(SystemExit, match="2"):
        main([word, "x"])
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("pair", [("q8_0", "had_q5_0"), ("had_q4_0", "q4_0"), ("f16", "turbo4")])
def test_the_flags_that_advice_gives_for_a_kv_pair_give_that_pair(parse, pair):
    parsed = parse(f"-m x {kv_pairs.as_flags(pair)}")
    assert (kv_pairs.ladder(parsed.options.fit, [256]), parsed.said) == ([pair], "")
