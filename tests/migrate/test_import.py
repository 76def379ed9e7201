"""Launch files as people keep them. The expected values are model-labelled."""

import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

FILES = Path(__file__).parent / "files"
SAMPLES = json.loads((FILES / "expected.json").read_text())  # gives only the commoner keys
MORE = json.loads((FILES / "expected_more.json").read_text())
COMMON_KEYS = {key for expected in SAMPLES.values() for key in expected}

SAVED = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0").encode(),
    "in a post": lambda text: f"Here's mine:\n\n```\n{text}```\n\nIt's quick.\n".encode(),
}


def text_of(name):
    return (FILES / name).read_text(encoding="utf-8")


def notes_of(result):
    return "\n".join(result["notes"])


@pytest.mark.parametrize("name", [*SAMPLES, *MORE])
def test_a_file_gives_its_settings_however_it_is_saved(cli, imported, name):
    by_name = json.loads(cli("import", FILES / name, "--json").out)
    assert list(by_name)[:3] == ["settings", "conflicts", "notes"]
    results = {how: imported(save(text_of(name))) for how, save in SAVED.items()}
    for how, result in {"by name": by_name, **results}.items():
        found = result["settings"] | ({"conflicts": c} if (c := result["conflicts"]) else {})
        if name in SAMPLES:
            found = {key: value for key, value in found.items() if key in COMMON_KEYS}
        assert found == (SAMPLES | MORE)[name], how


@pytest.mark.parametrize("name", [*SAMPLES, *MORE])
def test_what_import_prints_is_a_script_with_the_same_settings(cli, imported, name):
    printed = cli("import", FILES / name).out
    again = imported(printed)
    assert again["settings"] == imported(text_of(name))["settings"]
    assert again["conflicts"] == []


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("repeated_flags.txt", "-np 1 conflicts with --parallel 2"),
        ("repeated_flags.txt", "gives each request 49,152 of the 98,304 tokens"),
        ("lost_backslash.sh", "follows the backslash on line 1"),
        ("lost_backslash.sh", "Line 4 (--top-k ...) is orphaned: no backslash"),
        ("lost_backslash.sh", "Line 6 (--min-p ...) is orphaned"),
        ("shell_in_unit.service", "Line 9 (--top-k ...) is orphaned"),
        ("shell_in_unit.service", "The variables in -/etc/default/llama are missing"),
        ("relative.cmd", "Line 12 (--temp ...) is orphaned: no ^"),
        ("ik_llama.service", "-vhad repeats -vhad"),
        ("ik_llama.service", "--no-mmap copies the weights"),
        ("start_qwen.ps1", "is /mnt/e/gguf/"),
        ("compose_list.yml", "Outside it, use ./weights/Qwen3.6"),
        ("compose_list.yml", "Reading 256 tokens a step"),
        ("docker_run.sh", "--port 18080"),
        ("array_args.sh", "$(nproc) is left as it is"),
        ("array_args.sh", "PORT depends on a condition"),
        ("compose_anchors.yaml", "This is coder. --pick chooses another: embeddings."),
        ("reddit_post.md", "-ot is read as --n-cpu-moe 20"),
    ],
)
def test_notes(imported, name, note):
    assert note in notes_of(imported(text_of(name)))


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("-ngl 20", "leaves whole layers"),
        ("-ctk q4_0 -ctv q8_0", "swap the two"),
        ("-ctk planar3", "pintpot will refuse this: --cache-type-k"),
        ("--ctx-sise 9", "'--ctx-sise' is unknown, and is left out. Did you mean --ctx-size?"),
        ("-c lots", "-c takes a whole number, not 'lots'. It is left out."),
        ("--port $PORT -c 9", "PORT is not set in the file"),
        ("--alias 'a", "never closed"),
    ],
)
def test_what_is_wrong_or_wasteful_is_a_note_and_no_failure(imported, flags, note):
    result = imported(f"llama-server -m x.gguf {flags}")
    assert result["settings"]["model"] == "x.gguf" and note in notes_of(result)


@pytest.mark.parametrize(
    "text",
    [
        "llama-server -m q.gguf\\\n-c 9",
        "llama-server -m q.gguf -c\n9",
        'llama-server -m q.gguf \\\n `# why` \\\n ${V:+--mmproj "$V"} -c 9',
        "me@box:~/llama.cpp$ ./llama-server -m q.gguf -c 9",
        "PS C:\\llama> .\\llama-server.exe -m q.gguf -c 9",
        "C:\\llama>llama-server.exe ^ -m q.gguf ^ -c 9",
        "I use llama-server -m q.gguf -c 9. It works.",
        "Try `llama-server -m q.gguf -c 9`, it's quick.",
        "llama-bench -m x.gguf -ngl 9\nllama-server -m q.gguf -c 9 &\nsleep 5",
        'start() {\n  local ctx=9\n  "$BIN" -m q.gguf -c $ctx\n}',
        "docker run -it -c 512 --entrypoint /app/llama-server img -m q.gguf -c 9",
        "docker run -m 8g llama.cpp:full --server -m q.gguf -c 9",
        "docker run --gpus all `\n llama.cpp:server `\n -m q.gguf -c 9",
        "python3 -m vllm.entrypoints.openai.api_server --model q.gguf --max-model-len 9",
        "vllm serve --enforce-eager q.gguf --max-model-len 9 --limit-mm-per-prompt.image 2 -O3",
        "[Service]\nExecStart=/bin/bash -c 'cd /x && exec ./llama-server -m q.gguf -c 9'",
        '- --model\n- q.gguf\n- -c\n- "9"',
        'FROM x/llama.cpp:server\nENV LLAMA_ARG_CTX_SIZE 9\nCMD ["-m", \\\n  "q.gguf"]',
        'FROM debian\nENTRYPOINT ["/app/llama-server", "-c", "9"]\nCMD ["-m", "q.gguf"]',
        "FROM debian\nRUN make llama-server -j\nARG C=9\nCMD llama-server -m q.gguf -c ${C}",
        "[Container]\nImage=x/llama.cpp:server\nExec=-m q.gguf \\\n -c 9\n[Service]\nNice=1",
        "[Container]\nImage=a\nEnvironment=LLAMA_ARG_MODEL=q.gguf LLAMA_ARG_CTX_SIZE=9",
        "VERSION = 1\n[q]\nMODEL = q.gguf\nC = 9",
        "My flags:\n```\n-m q.gguf -c 9\n```",
        "My flags:\n\n> -m q.gguf\n> -c 9\n\nIt's quick.",
        "```\nllama-server -m q.gguf\n```\nand for long files:\n```\n-c 9\n```",
        "```\n-c 9\n```\ngoes after\n```\nllama-server -m q.gguf\n```",
        "The model:\n```\n-m q.gguf\n```\nThe rest:\n```\n-c 9\n```",
        "I use `llama-server -c 9` with:\n```\n-m q.gguf\n```",
        "```\nllama-server -m q.gguf -c 9\n```\nDocker needs\n```\n--gpus all\n```",
        "- --model q.gguf\n- -c 9",
        '["-m", "q.gguf", "-c", "9"]',
        "ARGS=(\n  -m q.gguf\n  -c 9\n)",
        'LLAMA_FLAGS="-m q.gguf -c 9"',
        '$flags = @("-m", "q.gguf", "-c", "9")',
    ],
)
def test_one_command_said_many_ways(imported, text):
    assert imported(text)["settings"] == {"model": "q.gguf", "ctx_size": 9}


@pytest.mark.parametrize(
    "text",
    [
        "command:\n  - -c\n  - '9'\n  - --temp\n  - '1'",
        "args: [-c, 9, --temp, 1]",
        "services:\n  llm:\n    build: .\n    command: -c 9 --temp 1",
    ],
)
def test_flags_alone_in_yaml(imported, text):
    assert imported(text)["settings"] == {"ctx_size": 9, "temperature": 1}


def test_a_block_of_flags_is_mentioned_once(imported):
    assert imported("Mine:\n```\n-m q.gguf\n```")["notes"] == []
    joined = imported("```\nllama-server -m q.gguf\n```\nAdd\n```\n--temp 1\n```")
    assert joined["notes"] == ["The block of flags at line 6 is included."]


@pytest.mark.parametrize(
    "first", ["```\nllama-server -m a.gguf\n```", "`llama-server -m a.gguf`\n\n"]
)
def test_a_block_with_a_model_of_its_own_is_another_choice(imported, first):
    text = f"{first}\nor else\n```\n-m b.gguf -c 9\n```"
    assert imported(text)["settings"] == {"model": "a.gguf"}
    assert imported(text, "--pick", 6)["settings"] == {"model": "b.gguf", "ctx_size": 9}


@pytest.mark.parametrize(
    ("text", "context"),
    [
        ("llama-server -c 524288 -np 2", 262144),
        ("llama-server -c 524288 -np 4", 262144),  # any one of them may use more than its quarter
        ("llama-server -c 1048576 -np 2 --rope-scaling yarn --rope-scale 2", 524288),
        ("llama-server -c 524288 -np 2 -kvu -no-kvu", 262144),
        ("LLAMA_ARG_KV_UNIFIED=0 LLAMA_ARG_CTX_SIZE=524288 llama-server -np 2", 262144),
        ("[q]\nmodel = q.gguf\nc = 524288\nnp = 2\nkv-unified = false", 262144),
        ("llama-server -c 524288", 524288),
        ("llama-server -c 524288 -np 2 -kvu", 524288),
        ("llama-server --kv-unified-per-slot 524288 -np 2", 524288),
        ("--max-model-len 524288 --max-num-seqs 2", 524288),
        ("pintpot serve -c 524288 -np 2", 524288),
    ],
)
def test_a_context_that_was_divided_does_not_switch_yarn_on(imported, text, context):
    result = imported(text)
    assert f"--ctx-size {context}" in result["command"]
    assert ("so it becomes" in notes_of(result)) == (str(context) not in text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('llama-server -m "$MODEL" -c 9', "--model|a b|--ctx-size|9"),
        ("llama-server $EXTRA -m $MODEL $EXTRA", "--model|a b"),
        ("M=$DIR/'$x'.gguf\nllama-server --model=$M", "--model|/d/$x.gguf"),
        ("llama-server -m %MODEL% --api-key %KEY%", "--model|a b|--api-key|k"),
        ('vllm serve "$MODEL" --port $PORT', "--model|a b"),
        ("docker run $EXTRA llama.cpp:server -m /m/$MODEL", "--model|/m/a b"),
        ('docker run --rm "$IMAGE" -m $DIR/q.gguf -c 9', "--model|/d/q.gguf|--ctx-size|9"),
        ("$SUDO llama-server -m $MODEL\n$EXTRA -c 9", "--model|a b|--ctx-size|9"),
        ("M=$OTHER\nllama-server -m ${M:-$MODEL}", "--model|a b"),
        ('vllm serve --port "$PORT" q', "--model|q"),
        ("vllm serve $EXTRA q", "--model|q"),
        ("services: {a: {image: llama.cpp, environment: [LLAMA_ARG_MODEL=$MODEL]}}", "--model|a b"),
    ],
)
def test_a_name_keeps_a_variable_that_the_file_does_not_set(imported, text, words):
    script = 'pintpot() { shift; IFS="|"; printf %s "$*"; }\n' + imported(text)["command"]
    given = {"MODEL": "a b", "DIR": "/d", "KEY": "k", "EXTRA": "--oops"}
    ran = subprocess.run(["/bin/sh", "-c", script], env=given, capture_output=True, text=True)
    assert ran.stdout == words


def test_a_variable_that_is_kept_is_said_to_be(imported):
    result = imported('CUDA_VISIBLE_DEVICES=$GPU llama-server -m "$MODEL"')
    assert result["settings"] == {"model": "${MODEL}"}
    assert result["command"].startswith('CUDA_VISIBLE_DEVICES="${GPU}" pintpot')
    assert "$MODEL is not set in the file, so the command keeps it." in result["notes"]
    assert "empty" not in notes_of(result)
    assert "No model is named" in notes_of(imported('llama-server -m "" -c 9'))


def test_a_context_may_have_its_thousands_marked(imported):
    assert imported("llama-server -c 131,072")["settings"] == {"ctx_size": 131072}


def test_a_long_dash_before_a_number_is_a_minus(imported):
    assert imported("llama-server \u2014n-predict \u20131")["settings"] == {"n_predict": -1}


def test_a_sound_command_gets_no_notes(imported):
    assert imported("llama-server -m x.gguf \\\n  -c 262144 -ngl 99\n")["notes"] == []
    assert "each request" not in notes_of(imported("llama-server -c 8 -np 2 -kvu"))
    assert "orphaned" not in notes_of(imported(text_of("flags_only.txt")))


def test_a_flag_beats_a_variable_and_that_is_a_conflict(imported):
    result = imported("LLAMA_ARG_CTX_SIZE=1 LLAMA_ARG_PORT=2 llama-server -c 3 --port 2")
    assert (result["settings"], result["conflicts"]) == ({"ctx_size": 3, "port": 2}, ["ctx_size"])


def test_pick(cli, imported):
    assert imported(text_of("swap_several.yaml"), "--pick", "gemma")["settings"]["ctx_size"] == 8192
    assert (
        imported("llama-server -c 1\nllama-server -c 2", "--pick", 2)["settings"]["ctx_size"] == 2
    )
    assert "one of: gemma, qwen3.6" in cli("import", FILES / "swap_several.yaml", "--pick", "x").err


def test_the_choice_of_gpus_is_carried_over(cli):
    assert cli("import", FILES / "swap_several.yaml").out.startswith(
        "CUDA_VISIBLE_DEVICES=1 pintpot"
    )


def test_nothing_is_run_and_the_environment_is_not_read(cli, imported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CTX", "7")
    monkeypatch.setenv("LLAMA_ARG_PORT", "7")
    script = 'touch a\nM=$(touch b)\nllama-server -m "$M" -a `touch c` -c ${CTX:-9} > d; touch e'
    expected = {"model": "$(touch b)", "alias": "`touch c`", "ctx_size": 9}
    assert imported(script)["settings"] == expected
    assert "--model '$(touch b)'" in cli("import", stdin=script.encode()).out
    tagged = "services:\n  a:\n    command: !!python/object/apply:os.mkdir [f]\n"
    assert cli("import", stdin=tagged.encode()).status == 1
    assert list(tmp_path.iterdir()) == []


def test_a_files_text_cannot_leave_the_comments(cli):
    text = (
        'services:\n  a:\n    command: ["llama-server", "-c", "9"]\n    env_file: "x\\nrm y\\e[2J"'
    )
    lines = cli("import", stdin=text.encode()).out.splitlines()
    assert all(line.startswith("# ") and line.isprintable() for line in lines[2:])
    assert any("rm y" in line for line in lines[2:])


def doubling(first, step, steps=40):
    return "\n".join([first, *(step.format(n=n + 1, m=n) for n in range(steps))]) + "\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no command"),
        ("MODEL=q.gguf\nwget $URL/$MODEL", "holds no command"),
        ("Start-Process -Wait", "holds no command"),
        ("It's a fine day.\n- really\nls -la\nllama-server --help\n", "holds no command"),
        ("--- a/file\n-removed line\n", "holds no command"),
        ("services:\n  db:\n    image: postgres\n    command: -c fsync=off\n", "holds no command"),
        ("services:\n  a:\n    command: [\n  b: 1\n c", "not valid YAML at line"),
        ("GGUF\x03\0\0\0", "is a model"),
        ("PNG\r\n\x1a\n\0\0\0", "not text"),
        ("#" * 300_000, "256 KiB"),
        ("llama-server" + " -v" * 2000, "1000 words"),
        ("llama-server -v\n" * 300, "256 commands"),
        ("llama-server -m " + "${A:-" * 99 + "}" * 99, "16 deep"),
        ("$a = " + "@(" * 99, "16 deep"),
        ("services: " + "[" * 99, "16 deep"),
        ("services: &a {b: *a}", "holds itself"),
        ("macros: {a: '${a}'}\nmodels: {m: {cmd: '${a}'}}", "16 deep"),
        (doubling("A0=xx", "A{n}=$A{m}$A{m}"), "1,048,576 characters"),
        (doubling("set A0=xx", "set A{n}=%A{m}%%A{m}%"), "1,048,576 characters"),
        (doubling("$A0 = 1", "$A{n} = $A{m}, $A{m}"), "1,048,576 characters"),
        (doubling("services: &a0 [x]", "a{n}: &a{n} [*a{m}, *a{m}, *a{m}]"), "1,048,576 char"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_what_cannot_be_imported_gets_one_line(cli, text, message):
    result = cli("import", stdin=text.encode())
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err


def test_a_missing_file(cli, tmp_path):
    assert "No such file" in cli("import", tmp_path / "start.sh").err
    assert "Is a directory" in cli("import", tmp_path).err


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_gives_settings_or_one_line(cli, data):
    text = text_of(data.draw(st.sampled_from([*SAMPLES, *MORE])))
    for _ in range(3):
        at = data.draw(st.integers(0, len(text)))
        junk = data.draw(st.text("\\\"'`$%^&*(){}[]<>|;:,=#@!-\n \u2013\u201cx0", max_size=3))
        text = text[:at] + junk + text[at + data.draw(st.integers(0, 20)) :]
    result = cli("import", "--json", stdin=text.encode())
    if result.status:
        assert (result.status, result.err.count("\n")) == (1, 1)
    else:
        assert isinstance(json.loads(result.out)["settings"], dict)
