"""pintpot's own flags and their variables."""

import math
import re

import pytest

from pintpot.cli.flags import sampling_from
from pintpot.migrate.flags.table import BY_KEY, FOREIGN, TABLE
from pintpot.options import Options, lookup
from pintpot.options.command_flags import OWN
from pintpot.options.values import ALL_LAYERS
from tests.support.paths import ROOT
from tools import flags_page

GIB = 2**30


def test_a_llama_server_command(parse):
    parsed = parse(
        "-hf a/b:Q4 -a q -c 4096 -t 3 -np 2 -ub 512 -b 256 -ctk q8_0 -ctv q8_0 -fa on "
        "--cache-ram 9 --no-mmap --device none --temp 0.6 --top-k 20 --repeat-last-n -1"
    )
    assert parsed.options == Options.of(
        "a/b:Q4",
        alias="q",
        device="cpu",
        ctx_size=4096,
        threads=3,
        parallel=2,
        ubatch_size=512,
        cache_type_k="q8_0",
        cache_type_v="q8_0",
        cache_ram=9,
        mmap=False,
        batch_size=256,
    )
    assert sampling_from(parsed.args) == {"temperature": 0.6, "top_k": 20, "repeat_last_n": -1}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-fa -c 0 -t -1 -np -1 --cache-ram -1 -ngl auto -ngl -1 -ts 0,0", {}),
        ("-ngl 30 -ncmoe 12 --mlock", {"n_gpu_layers": 30, "n_cpu_moe": 12, "mlock": True}),
        ("-ngl all --cpu-moe", {"n_gpu_layers": ALL_LAYERS, "n_cpu_moe": ALL_LAYERS}),
        ("-ts 3/2 -sm none -mg 1", {"tensor_split": (3, 2), "split_mode": "none", "main_gpu": 1}),
        ("-dev CUDA1", {"device": "cuda", "split_mode": "none", "main_gpu": 1}),
        ("--device interpret --expert-cache 2GiB", {"device": "interpret", "expert_cache": 2048}),
        ("--vram 24GiB,7.5G --ram 32GB", {"vram": (24 * GIB, 15 * GIB // 2), "ram": 32 * GIB}),
        ("--vram 8192MiB --ram 24", {"vram": (8 * GIB,), "ram": 24 * GIB}),
        ("--gpu 'RTX 3090, RTX 3060'", {"gpu": ("RTX 3090", "RTX 3060")}),
        ("--prefer speed -c=128K", {"prefer": "speed", "ctx_size": 131072}),
        ("--mmproj v --no-mmproj-offload", {"mmproj": "v", "no_mmproj_offload": True}),
        ("--spec-type none --spec-draft-n-min 2", {"spec_type": "none", "spec_draft_n_min": 2}),
        ("--rope-scaling YaRN --rope-scale 2", {"rope_scaling": "yarn", "rope_scale": 2}),
        ("--image-min-tokens -1 --image-max-tokens 99", {"image_max_tokens": 99}),
        ("--media-path d --media-allow-private-urls=0", {"media_path": "d"}),
        ("--allowed-media-domains a.test b.test", {"allowed_media_domains": ("a.test", "b.test")}),
        ("--slot-save-path d --cache-disk 99", {"slot_save_path": "d", "cache_disk": 99}),
        ("--context-shift --keep -1", {"context_shift": True, "keep": -1}),
        ("--context-shift off --max-queue 0", {"max_queue": 0}),
        ("--reasoning off --reasoning-budget 0", {"reasoning": "off", "reasoning_budget": 0}),
        ("--reasoning-format none", {"reasoning_format": "none"}),
        ("--preserve-thinking", {"preserve_thinking": True}),
        ("--no-preserve-thinking", {"preserve_thinking": False}),
        ("--chat-template-file t", {"chat_template_file": "t"}),
        ("""--chat-template-kwargs '{"a": [1]}'""", {"chat_template_kwargs": {"a": [1]}}),
    ],
)
def test_a_flag_reaches_its_setting(parse, line, expected):
    assert parse(f"-m x {line}").options == Options.of("x", **expected)


def test_every_setting_has_a_flag_and_no_name_has_two_meanings():
    assert Options().values().keys() <= BY_KEY.keys()
    names = [name for flag in TABLE.flags for name in flag.names.split()]
    assert sorted(name for name in set(names) if names.count(name) > 1) == []


def test_the_servers_own_flags(parse):
    args = parse("-m x --api-key a --api-key b c --no-webui -n 9 -l 5+1.5 -l 7-inf").args
    assert (args.api_key, args.webui, args.n_predict, args.host) == ("a,b,c", False, 9, None)
    assert sampling_from(args) == {"logit_bias": {5: 1.5, 7: -math.inf}}
    assert parse("-m x", LLAMA_API_KEY="k").args.api_key == "k"


def test_several_gpus_are_chosen_from_those_that_are_visible(parse):
    assert parse("-m x -dev CUDA0,CUDA2").env == {"CUDA_VISIBLE_DEVICES": "0,2"}
    parsed = parse("-m x -dev CUDA2,CUDA0", CUDA_VISIBLE_DEVICES="4,5,6")
    assert (parsed.values.device, parsed.env) == ("cuda", {"CUDA_VISIBLE_DEVICES": "6,4"})


def test_a_prompt_is_text_whatever_it_looks_like(parse):
    for prompt in ("-c 5 is what?", "- one\n- two", "\u201cquoted\u201d", "a=b", ""):
        assert parse(["-m", "x", "-p", prompt], "run").args.prompt == prompt


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--temp hot", "--temp takes a number, not 'hot'"),
        ("--temp nan", "--temp takes a number"),
        ("--port --host h", "--port needs a value"),
        ("-c", "-c needs a value"),
        ("--vram 24576", "--vram takes a size with its unit"),
        ("-ts 1,-1", "-ts takes one share for each GPU"),
        ("--chat-template-kwargs [1]", "takes a JSON object"),
        pytest.param("--chat-template-kwargs " + "[" * 9999, "16 deep", id="deep"),
    ],
)
def test_a_bad_value_names_its_flag(parse, line, message):
    parsed = parse(f"-m x {line}")
    assert (parsed.status, parsed.said.count("\n")) == (1, 1)
    assert message in parsed.said


def test_a_bad_value_names_its_variable(parse):
    assert "LLAMA_ARG_PORT takes a whole number" in parse("", LLAMA_ARG_PORT="web").said


def test_the_manual_lists_every_flag_and_variable():
    docs = ROOT / "docs" / "reference"
    manual = (docs / "flags.md").read_text() + (docs / "migrating.md").read_text()
    names = [name for flag in OWN + FOREIGN for name in flag.names.split()]
    names += [flag.variable for flag in OWN if flag.variable]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_manuals_tables_are_generated_from_the_table_of_flags():
    page = flags_page.PAGE.read_text("utf-8")
    emptied = re.sub(r"(-->\n\n)(\|.*\n)+", r"\1", page)
    assert "`--ctx-size` |" not in emptied
    assert flags_page.with_tables(emptied) == page, "run `python tools/flags_page.py`"


def test_each_flag_has_a_variable():
    assert [flag for flag in TABLE.own if TABLE.by_variable(lookup.variable_of(flag)) != flag] == []
