import argparse
import json

import pytest

from pintpot.cli import bench
from pintpot.errors import SettingsError
from pintpot.options import Options
from tests.support.driver import capacity_for
from tests.support.hash_backend import HashBackend


def run(model, *flags):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    arguments = parser.parse_args(["-p", "20", "-n", "2", "-r", "2", *flags])
    return bench.run(Options.of(str(model), threads=1), arguments)


def test_depth_is_real_pages_and_the_work_is_as_asked():
    backend = HashBackend(capacity_for(1024, 1, 32, 0))
    watch = bench.Stopwatch(backend, ubatch_size=32)
    watch.fill()
    assert (backend.pages != -1).all()
    backend.steps.clear()
    watch.prefill(900, 40)
    watch.decode(900, 2)
    spans = [(span.start, len(span.tokens), span.outputs) for (span,) in backend.steps]
    assert spans == [(900, 32, 0), (932, 8, 1), (900, 1, 1), (901, 1, 1)]


def test_json_has_a_row_for_each_depth(standin, capsys):
    assert run(standin(), "-d", "300,0", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    shallow, deep = report["rows"]
    assert (shallow["depth"], deep["depth"]) == (0, 300)
    # The tiny model has two attention layers, each with two f16 heads of 256 keys and values.
    assert deep["decode_bytes"] - shallow["decode_bytes"] == 300 * 2 * 2 * 2 * 256 * 2
    for profile in (deep["prefill_profile"], deep["decode_profile"]):
        assert sum(profile.values()) == pytest.approx(1)
        assert profile["attention"] > 0
    assert shallow["predicted_decode"] > deep["predicted_decode"] > 0
    assert shallow["predicted_prefill"] > deep["predicted_prefill"] > deep["predicted_decode"]
    rate = deep["decode"]["median"] * deep["decode_bytes"]
    assert deep["bandwidth_share"] == pytest.approx(rate / report["bandwidth"]["median"])


def test_the_table_says_how_depth_was_reached(standin, capsys):
    run(standin(), "-d", "1000", "-r", "1")
    output = capsys.readouterr().out
    assert all(text in output for text in ("Prefill 20", "1,000", "GB/s", "copying one page"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-d", "4k"], "-d takes"),
        (["-d=-1"], "-d takes"),
        (["-r", "0"], "-r must"),
        (["-d", "2000000"], "greatest -d plus"),
    ],
)
def test_bad_flags_are_named(standin, flags, message):
    with pytest.raises(SettingsError, match=message):
        run(standin(), *flags)
