from xml.etree import ElementTree

import pytest

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.compare.roofline import Demands
from pintpot.loader import load_model, open_checkpoint

SMALL = ["-r", "1", "-p", "16", "-n", "3", "-c", "256", "-t", "1", "--ik-bench", ""]


def test_ratios_are_taken_round_by_round():
    results = {"ours": [[10], [40], [30]], "theirs": [[10], [10], [20]]}
    assert report.table(["Speed"], results, higher_is_better=True).splitlines() == [
        "| Engine | Speed | ours is faster by |",
        "| --- | --- | --- |",
        "| ours | 30.0 (10.0-40.0) |  |",
        "| theirs | 10.0 (10.0-20.0) | 1.50 (1.00-4.00) |",
    ]


def test_fewer_seconds_is_faster():
    table = report.table(["Ready"], {"ours": [[1]], "theirs": [[4]]}, higher_is_better=False)
    assert table.endswith("| 4.00 (4.00-4.00) | 4.00 (4.00-4.00) |")


def test_the_best_variant_is_chosen_by_median_for_each_column():
    plain, repacked = [[9, 5], [1, 5], [1, 5]], [[2, 1], [2, 1], [2, 9]]
    assert report.best_of([plain, repacked]) == [(2, 5)] * 3


@pytest.mark.parametrize(("flags", "heading"), [([], "Decode 3"), (["--startup"], "First token")])
def test_pintpot_is_timed_through_its_server(standin, capsys, flags, heading):
    assert main(["-m", str(standin()), "--rival-python", "", *SMALL, *flags]) == 0
    output = capsys.readouterr().out
    assert heading in output
    assert "| pintpot" in output


@pytest.mark.full
def test_every_section_on_a_tiny_model(standin, capsys, tmp_path):
    flags = [
        "-s",
        "deep,prompt,operations,growth",
        "--long-prompt",
        "200",
        "-d",
        "96",
        "--growth",
        "0,128,512",
    ]
    flags += ["--plot", str(tmp_path / "depth.svg"), "--rival-python", ""]
    assert main(["-m", str(standin()), *SMALL, *flags]) == 0
    output = capsys.readouterr().out
    assert "Decode 3 at 96, q8_0" in output
    assert "a prompt of 200 tokens" in output
    assert output.count("% at ") >= 12
    circles = ElementTree.parse(tmp_path / "depth.svg").findall(".//{*}circle")
    assert len(circles) == 6


def test_a_decoded_tokens_bytes_are_those_that_the_model_counts(standin):
    counted = Demands(standin(), 1, 0).bytes
    model = load_model(open_checkpoint(standin()))
    # The rest is norms and convolutions.
    assert 0.95 < (counted["project"] + counted["experts"]) / model.decode_bytes <= 1


def test_an_engine_that_fails_is_reported_with_its_log(standin, capsys):
    assert main(["-m", str(standin()), "--rival-python", "", *SMALL, "-t", "100000"]) == 1
    assert "(-t) must be between 1 and 1024" in capsys.readouterr().err


@pytest.mark.full
def test_each_compression_is_compared_with_the_plain_form(capsys):
    flags = ["-s", "compression", "--size", "tiny", "-d", "96", "--rival-python", ""]
    assert main([*SMALL, *flags]) == 0
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "tiny" in line]
    assert [bool(row[3].strip()) for row in rows] == [False, True, True, True, False, True]
