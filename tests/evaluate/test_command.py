"""`pintpot eval`, as a user runs it."""

import shutil
from xml.etree import ElementTree

import pytest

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
    assert list((tmp_path / "cache").glob("eval-*")) == []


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
    odd, picture = shutil.copy(model, tmp_path / "[red]<a>&.gguf"), tmp_path / "plot.svg"
    words = "-f", text_file, *SHORT, "--kv", "q4_0,q8_0", "--needle", 500, "--needle-trials", 1
    status, out, err = run_eval(odd, *words, "--plot", picture)
    assert status == 0 and out.count("| [red]<a>& | q4_0/q4_0 |") == 2
    assert all(name in out for name in ("Perplexity", "KL 99%", "Top-1", "At 25%", "±"))
    assert "q8_0/q8_0: Perplexity" in err
    svg = ElementTree.parse(picture)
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
        ("-f TEXT --plot nowhere/plot.svg", "cannot write"),
        ("--needle 20", "too short"),
        ("--needle 100000", "Lower -c or --needle"),
        ("--needle 500 --reference OTHER", "Name one with -f"),
        ("--hellaswag", "needs a file"),
        ("--hellaswag TEXT", "not tasks of 6 lines"),
        ("--kl-divergence --kl-divergence-base TEXT", "not a whole file of saved logits"),
    ],
)
def test_a_mistake_is_one_line(model, standin, text_file, run_eval, line, message):
    names = {"TEXT": text_file, "OTHER": standin("slice", hollow=True)}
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
