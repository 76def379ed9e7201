"""`pintpot eval`, as a user runs it."""

import errno
import io
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import zipfile
from unittest import mock
from xml.etree import ElementTree

import pytest

from pintpot.evaluate import comparison
from tools.vision_standin import write_mmproj

SHORT = ("-c", 48, "--chunks", 2)


@pytest.fixture(scope="module")
def model(standin):
    return standin("tiny-llama", "q8_0")


def test_kv_pairs_side_by_side(model, text_file, results, tmp_path):
    rows = results(model, "-f", text_file, *SHORT, "--kv", "q8_0,q8_0/q4_0", "--kv", "Q4_0")
    pairs = [f"{row['cache_type_k']}/{row['cache_type_v']}" for row in rows]
    assert pairs == ["f16/f16", "q8_0/q8_0", "q8_0/q4_0", "q4_0/q4_0"]
    assert [row["is_reference"] for row in rows] == [True, False, False, False]
    assert [row["kv_bytes"] / rows[0]["kv_bytes"] * 32 for row in rows] == [32, 17, 13, 9]
    means = [row["kl_divergence"]["mean"]["value"] for row in rows[1:]]
    assert 0 < means[0] < means[1] < means[2]
    assert {path.name for path in (tmp_path / "cache").iterdir()} <= {".lock"}


def test_drafts_and_an_encoder_change_no_figure(
    standin, text_file, run_eval, tmp_path, monkeypatch
):
    def report(model):
        status, out, err = run_eval(model, "-f", text_file, *SHORT, "--json")
        assert (status, err, json.loads(out)["version"]) == (0, "", 1)
        return json.loads(out)["results"][0] | {"model": ""}

    def load(*arguments, real=comparison.load_backend):
        loaded = real(*arguments)
        assert not loaded.plan.fit.has_mtp and loaded.encoder is None
        return loaded

    plain = report(standin("tiny", "q8_0"))
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "mtp")
    monkeypatch.setattr(comparison, "load_backend", load)
    write_mmproj(tmp_path / "mmproj-F16.gguf")
    assert report(shutil.copy(standin("tiny", "q8_0", mtp=True), tmp_path)) == plain


def test_saved_logits_stand_for_the_reference_and_its_text(standin, text_file, results, tmp_path):
    first, second, saved = standin("tiny", "q8_0"), standin("tiny", "q4_0"), tmp_path / "saved"
    words = "-f", text_file, *SHORT, "--unscored", 5
    _, direct = results("-m", second, "--reference", first, *words, "--save-logits", saved)
    assert direct["tokens"] == 2 * 43 and direct["kl_divergence"]["mean"]["value"] > 0.001
    assert results(second, "--reference", saved) == [direct]
    assert results(second, "--reference", saved, "-f", text_file) == [direct]
    assert results("-m", first, "-m", second, *words, "--kl-divergence")[1] == direct
    assert results(second, "--reference", saved, "--chunks", 1)[0]["tokens"] == 43


def test_a_table_and_a_plot_show_names_as_they_are(model, text_file, run_eval, tmp_path):
    odd, image = shutil.copy(model, tmp_path / "[red]<a>&.gguf"), tmp_path / "plot.svg"
    words = "-f", text_file, *SHORT, "--kv", "q4_0,q8_0", "--needle", 500, "--needle-trials", 1
    status, out, err = run_eval(odd, *words, "--plot", image)
    assert status == 0 and out.count("| [red]<a>& | q4_0/q4_0 |") == 2
    assert all(name in out for name in ("Perplexity", "KL 99%", "Top-1", "At 25%", "±"))
    assert "q8_0/q8_0: Perplexity" in err
    svg = ElementTree.parse(image)
    assert "[red]<a>&, q4_0/q4_0" in [each.text for each in svg.iterfind("{*}text")]
    small, large = ((float(c.get("cx")), float(c.get("cy"))) for c in svg.iterfind("{*}circle"))
    assert small[0] < large[0] and small[1] < large[1]  # left of it, and above


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_as_an_editor_saves_it(model, text_file, results, tmp_path, encoding):
    (saved := tmp_path / "t").write_bytes(
        text_file.read_text().replace("\n", "\r\n").encode(encoding)
    )
    assert results(model, "-f", saved, *SHORT) == results(model, "-f", text_file, *SHORT)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a test"),
        ("-f TEXT -c 4096", "one chunk takes 4,096"),
        ("-f TEXT -c 2", "none to score"),
        ("-f TEXT --kv q8_0/q9", "The types are f16"),
        ("-f TEXT --chunks many", "takes a whole number"),
        ("-f nowhere.txt", "No such file"),
        ("-f TEXT missing.gguf -c 48", "no model at 'missing.gguf'"),
        ("-f TEXT -c 48 --reference OTHER", "another vocabulary"),
        ("-f TEXT --save-logits TEXT", "would overwrite"),
        ("-f TEXT --plot nowhere/plot.svg", "no folder"),
        ("-f TEXT --plot a.png", "Name it a.svg"),
        ("-f TEXT --plot a --save-logits ./a", "the same file"),
        ("-f TEXT --save-logits PIPE", "is not a file"),
        ("-f TEXT --plot PIPE", "is not a file"),
        ("-f TEXT --kl-divergence", "nothing to compare"),
        ("-f EMPTY", "has 0 tokens"),
        ("--hellaswag EMPTY", "is empty"),
        ("--needle 20", "too short"),
        ("--needle 100000", "Lower -c or --needle"),
        ("--needle 500 --reference OTHER", "Name one with -f"),
        ("--hellaswag", "needs a file"),
        ("--hellaswag TEXT", "not tasks of 6 lines"),
        ("--kl-divergence --kl-divergence-base TEXT", "not a whole file of saved logits"),
    ],
)
def test_a_mistake_is_one_line(
    model, standin, text_file, run_eval, tmp_path, monkeypatch, line, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "EMPTY").touch()
    getattr(os, "mkfifo", os.mkdir)("PIPE")
    names = {"TEXT": text_file, "OTHER": standin("slice", sparse=True)}
    status, out, err = run_eval(model, *(names.get(word, word) for word in line.split()))
    assert status and (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"ctx": "a", "endings": ["a", "b", "c", "d"]}', "use the validation set"),
        ('{"ctx": "a", "endings": ["a"], "label": 0}', "4 endings"),
        ('{"ctx": "a", "endings": [1, 2, 3, 4], "label": 0}', "line 1 is not"),
        ('{"ctx": ' + "[" * 9999, "line 1 is not"),
    ],
    ids=["unlabelled", "short", "numbers", "deep"],
)
def test_a_bad_task_is_named(model, run_eval, tmp_path, row, message):
    (tmp_path / "tasks").write_text(row)
    assert message in run_eval(model, "--hellaswag", tmp_path / "tasks")[2]


@pytest.mark.parametrize("flag", ["-f", "--hellaswag"])
def test_an_archive_is_not_scored_as_text(model, text_file, run_eval, tmp_path, flag):
    with zipfile.ZipFile(tmp_path / "wiki.zip", "w") as archive:
        archive.write(text_file)
    status, _, err = run_eval(model, flag, tmp_path / "wiki.zip", *SHORT)
    assert status == 1 and "Unpack an archive" in err


@pytest.mark.parametrize("flag", ["--save-logits", "--plot"])
def test_a_full_disk_keeps_the_old_file(model, text_file, run_eval, tmp_path, flag):
    run_eval(model, "-f", text_file, *SHORT, flag, tmp_path / "old")
    old = (tmp_path / "old").read_bytes()
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        status, _, err = run_eval(model, "-f", text_file, "-c", 32, flag, tmp_path / "old")
    assert status == 1 and "No space left" in err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old": old}


def test_a_log_shows_how_far_a_long_run_is(model, text_file, run_eval):
    with mock.patch("pintpot.cli.eval_report.LOG_SECONDS", 0):
        assert "chunk 2 of 2\n" in run_eval(model, "-f", text_file, *SHORT)[2]


def test_a_reference_needs_room(model, text_file, run_eval):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    words = model, "-f", text_file, *SHORT, "--kv", "q8_0"
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000)):
        assert "Lower --chunks" in run_eval(*words)[2]
    with mock.patch("tempfile.TemporaryFile", return_value=Full()):
        assert "No space left on device. Give --save-logits" in run_eval(*words)[2]


STOPPED = """
import signal, sys
from pintpot.cli import main
from pintpot.evaluate.saved_logits import LogitsWriter, SavedLogits
from pintpot.formats import output_file
output_file._nameless_file = lambda _: None  # as where a file must have a name
stop = lambda *_: signal.raise_signal(int(sys.argv[1]))
if "--kv" in sys.argv:
    SavedLogits.rows = stop
else:
    LogitsWriter.add = stop
main(sys.argv[2:])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("how", "more", "status"),
    [(signal.SIGTERM, "--save-logits a", 143), (9, "--kv q8_0", -9)],
)
def test_a_stopped_run_leaves_no_logits(model, text_file, tmp_path, how, more, status):
    words = int(how), "eval", model, "--device", "cpu", "-t", 1, "-f", text_file, *SHORT
    line = [sys.executable, "-c", STOPPED, *map(str, words), *more.split()]
    environment = os.environ | {"PINTPOT_CACHE": str(tmp_path)}
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_llama_perplexitys_logits_may_hold_nan(model, run_eval, tmp_path):
    header = b"_logits_" + struct.pack("<Iii4i", 4, 1024, 1, 1, 2, 3, 4)
    (tmp_path / "base").write_bytes(header + struct.pack("<2f", float("nan"), 0) + bytes(2048))
    assert "Make it again" in run_eval(model, "--reference", tmp_path / "base")[2]


def test_saved_logits_that_do_not_suit_are_refused(model, text_file, run_eval, tmp_path):
    saved, other = tmp_path / "saved", tmp_path / "other.txt"
    run_eval(model, "-f", text_file, *SHORT, "--save-logits", saved)
    other.write_text("Another text. " * 50)
    assert "made with -c 48" in run_eval(model, "--reference", saved, "-c", 64)[2]
    assert "leave out -f" in run_eval(model, "--reference", saved, "-f", other)[2]
    whole = saved.read_bytes()
    for damaged, message in ((whole[:-1], "not a whole"), (b"PINTLOGS\2" + whole[9:], "format 2")):
        saved.write_bytes(damaged)
        assert message in run_eval(model, "--reference", saved)[2]
