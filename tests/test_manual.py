"""Each command in the manual is run here on stand-ins, is run by another test, or says `# needs`.

No page's text reaches a shell: of a pipeline only pintpot's part is run. Servers use loopback.
"""

import ast
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import httpx
import pytest

import pintpot
from pintpot import cli
from tests.oracles.required import missing
from tests.support import manual
from tests.support.command import served
from tests.support.images import image_file
from tests.support.manual import PAGES, ROOT
from tools.vision_standin import write_mmproj

BLOCKS = list(manual.blocks())
QUICK = re.compile(r"pintpot (plan|export|import) |source |\w+=\S+$")
SLOW = re.compile(
    r"(git diff \| )?pintpot \w+|make run\b|curl (-s )?localhost:8080/|python tools/standin\.py "
)
CLIENTS = "tests/clients/test_real_clients.py"
RUN_ELSEWHERE = {
    r"python -m benchmarks\.speculation": "tests/benchmarks/test_speculation.py::"
    "test_steps_and_failing_drafts_on_a_tiny_model",
    r"python -m benchmarks\.routing": "tests/benchmarks/test_routing.py::"
    "test_every_table_is_printed_and_a_second_run_reads_no_text",
    r"python -m benchmarks\.gpu\.counts": "tests/benchmarks/test_step_counts.py::"
    "test_the_report_has_every_case_and_no_spills",
    r"python -m benchmarks\.growth": "tests/benchmarks/test_growth.py::test_every_input_is_read",
    r"make bench( |$)": "tests/benchmarks/test_comparison.py::test_every_section_on_a_tiny_model",
    r"make agent-eval": "tests/benchmarks/test_agents.py::test_a_task_is_done_through_each_sdk",
    r"vllm-router ": "tests/server/test_replicas.py::"
    "test_a_conversation_stays_with_its_cache_and_outlives_its_replica",
    r"export (ANTHROPIC|API|CLAUDE)_": f"{CLIENTS}::test_claude_code_edits_a_file",
    r"pintpot launch ": f"{CLIENTS}::"
    "test_launch_overrides_the_users_settings_and_leaves_their_file",
    r"pintpot (ps|stop)$": "tests/cli/test_launch.py::"
    "test_a_server_is_started_shared_and_stopped_after_the_last_agent",
    r"pintpot (pull |list$)": "tests/cli/test_models.py::"
    "test_a_broken_pull_is_listed_as_unfinished_and_resumes",
    r"(uv tool|pip) install \.$": "tests/test_packages.py::"
    "test_with_no_compiler_three_commands_start_an_agent",
    r"pintpot rm ": "tests/cli/test_models.py::test_rm_asks_first_and_leaves_the_hubs_cache_sound",
    r"pintpot serve( --sleep-idle-seconds \d+)?$": "tests/server/test_switching.py::"
    "test_other_programs_models_are_served_in_place_and_prompts_outlive_a_switch",
    r"pintpot plan .* --n-cpu-moe 0 ": (
        "tests/plan/explain/test_recipes.py::test_the_refusal_in_the_manual"
    ),
}
RUNS_TESTS = re.compile(r"(make test(-full)?|pytest)( |$)")
OUTPUT = re.compile(r".*──►|prompt of \d+ tokens")

MODEL_NAME = re.compile(r"demo|MODEL|FILE|.*\.gguf|Qwen3\.6-35B-A3B|(owner|unsloth|Qwen)/.*")
MODEL_FLAGS = ("-m", "--reference", "serve", "quantize")
KEY = "a-key"
TEXT = "".join(f"One more than {number} is {number + 1}.\n" for number in range(240)).encode()
SCRIPT = b"llama-server -m /m/qwen.gguf -c 262144 -np 1 --jinja \\\n --parallel 2\n --temp 0.6\n"
INPUTS = {  # by the word before the file's name
    "-f": TEXT,
    "--calibrate": TEXT,
    "--api-key-file": KEY.encode(),
    "--image": image_file(),
    "import": SCRIPT,
}


def kind(command):
    if command.comment.startswith("needs "):
        return "marked"
    if OUTPUT.match(command.line):
        return "output"
    if any(re.match(pattern, command.line) for pattern in RUN_ELSEWHERE):
        return "elsewhere"
    kinds = {"tests": RUNS_TESTS, "quick": QUICK, "slow": SLOW}
    return next((name for name, pattern in kinds.items() if pattern.match(command.line)), None)


def commands(*kinds):
    return [(b.place, each) for b in BLOCKS for each in b.commands if kind(each) in kinds]


def blocks_with(wanted):
    found = (block for block in BLOCKS if any(kind(each) == wanted for each in block.commands))
    return [pytest.param(block, id=block.place) for block in found]


def our_words(line):
    """Without the rest of a pipeline, and without redirections."""
    return shlex.split(re.split(r" [|>] ", line.removeprefix("git diff | "))[0])


def dry_run(*words):
    alone = {"PATH": os.environ["PATH"]}  # or it inherits the ARGS of `make test-full ARGS=...`
    return subprocess.check_output(["make", "-n", "-s", "-C", ROOT, *words], env=alone, text=True)


class Reader:
    """Types a block's commands in an empty folder, where each file that they name is a stand-in."""

    def __init__(self, model, capsys, stack):
        self._model, self._capsys, self._stack = str(model), capsys, stack
        self._url = None

    def follow(self, block, wanted):
        for command in (each for each in block.commands if kind(each) == wanted):
            if not re.fullmatch(r"\w+=\S+", command.line):
                program, *words = our_words(command.line)
                said = getattr(self, program)(words)
                assert not command.shown or said == command.shown

    def pintpot(self, words):
        words = [self._stand_in(*pair) for pair in zip(["", *words], words, strict=False)]
        if words[0] == "serve":
            return self._serve(words[1:])
        words += {"run": ["-n", "4"], "bench": ["-r", "1"]}.get(words[0], [])
        self._capsys.readouterr()
        with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello"))):
            status = cli.main(words)
        out, err = self._capsys.readouterr()
        assert status == 0 and out + err, (words, err)
        return out

    def make(self, words):
        """What it would run once it has installed; tests/test_packages.py installs."""
        program, *rest = shlex.split(dry_run(*words).splitlines()[-1])
        assert program == ".venv/bin/pintpot"
        self.pintpot(rest)

    def source(self, words):
        """The script is that of the environment which `make install` creates."""
        (script,) = words
        assert f"-m venv {script.removesuffix('/bin/activate')} " in dry_run("-B", "install")

    def curl(self, words):
        if not shutil.which("curl"):
            missing("needs curl")
        if not self._url:
            self._serve(["-m", self._model])
        words = [word.replace("localhost:8080", self._url) for word in words]
        assert subprocess.check_output(["curl", "-sSf", "--noproxy", "*", *words], timeout=120)

    def python(self, words):
        script, made, *flags = words
        subprocess.run([sys.executable, ROOT / script, made, *flags, "--hollow"], check=True)
        self.pintpot(["plan", "--model", str(next(Path().glob(f"{Path(made).stem}*")))])

    def _serve(self, flags):
        here = "--host", "127.0.0.1", "--port", 0, "-n", 4
        self._url, _ = self._stack.enter_context(served(*flags, *here))
        body = {"prompt": "Hello", "n_predict": 2, "ignore_eos": True}
        key = {"Authorization": f"Bearer {KEY}"}
        answer = httpx.post(f"{self._url}/completion", json=body, headers=key, timeout=120)
        assert answer.json()["tokens_predicted"] == 2

    def _stand_in(self, before, word):
        if before in MODEL_FLAGS and MODEL_NAME.fullmatch(word.removeprefix("$")):
            return self._model_named(word)
        if before in INPUTS:
            Path(Path(word).name).write_bytes(INPUTS[before])
            return Path(word).name
        return word.replace("~", os.getcwd())

    def _model_named(self, name):
        """Two names are two files, which `eval` can compare."""
        if not name.endswith(".gguf"):
            return self._model
        return str(shutil.copy(self._model, Path(self._model).with_name(Path(name).name)))


@pytest.fixture(scope="module")
def model(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_mmproj(folder / "mmproj-F16.gguf")
    return shutil.copy(standin("tiny", "f16"), folder)


@pytest.fixture
def reader(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack, mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield Reader(model, capsys, stack)


def test_each_command_is_run_or_says_what_it_needs():
    assert [f"{place}: {command.line}" for place, command in commands(None)] == []
    assert len(commands("quick")) > 5 < len(commands("slow"))


@pytest.mark.parametrize("block", blocks_with("quick"))
def test_quick_commands(reader, block):
    reader.follow(block, "quick")


@pytest.mark.full
@pytest.mark.parametrize("block", blocks_with("slow"))
def test_slow_commands(reader, block):
    reader.follow(block, "slow")


@pytest.mark.full
@pytest.mark.parametrize(
    "block", [pytest.param(block, id=block.place) for block in BLOCKS if block.language == "python"]
)
def test_programs(model, monkeypatch, capsys, block):
    class StandIn(pintpot.LLM):
        def __init__(self, name, **settings):
            assert MODEL_NAME.fullmatch(name)
            super().__init__(model, **settings | {"ctx_size": 2048})  # random weights never stop

    monkeypatch.setattr(pintpot, "LLM", StandIn)
    exec(block.text, {})


def test_pintpot_takes_the_flags_of_the_commands_that_are_not_run_in_ci(capsys):
    for place, command in commands("marked", "slow"):
        words = our_words(command.line)
        if words[0] == "pintpot":
            with (
                mock.patch(f"{cli.module_of(words[1])}.run", return_value=0),
                mock.patch.dict(os.environ),
            ):
                assert cli.main(words[1:]) == 0, (place, capsys.readouterr().err)


def test_the_tests_that_are_named_exist():
    for pattern, test in RUN_ELSEWHERE.items():
        path, _, name = test.partition("::")
        assert f"def {name}(" in (ROOT / path).read_text("utf-8")
        assert any(re.match(pattern, command.line) for _, command in commands("elsewhere")), pattern
    for place, command in commands("tests"):
        paths = re.findall(r"\btests/[\w/.]+", command.line)
        assert all((ROOT / path).exists() for path in paths), place


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "src").rglob("*.py"))
    constants = (n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    messages = "\n".join([(ROOT / "Makefile").read_text("utf-8"), *map(str, constants)])
    page = (ROOT / "docs" / "guide" / "troubleshooting.md").read_text("utf-8")
    parts = [part.strip() for quote in re.findall(r'"(.+?)"', page) for part in quote.split("…")]
    assert parts and [part for part in parts if part not in messages] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in manual.links(page)
        if not target.exists() or (anchor and anchor not in manual.anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {index, *(target for target, _ in manual.links(index))}
    assert [page for page in PAGES if page.parent != ROOT and page not in listed] == []
