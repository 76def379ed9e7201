"""The counts on which the NVIDIA back end's speed rests, at Qwen3.6's full size."""

import pytest

from benchmarks.gpu import counts, host_time, step_counts
from benchmarks.gpu.step_counts import CASES, Case
from pintpot.backends.gpu import missing
from pintpot.loader import load_model, open_checkpoint
from pintpot.plan.hardware import catalogue
from tests.oracles import required

DECODE, PREFILL = CASES[0], CASES[-2]


@pytest.fixture(scope="module")
def plan(standin):
    model = load_model(open_checkpoint(standin("full", "ud_iq4_xs", sparse=True)))
    return step_counts.plan_whole(model, *catalogue.imagine(["RTX 3090"], []))


@pytest.mark.parametrize("spans", [(1,), (8,), (3, 3, 3), (8,) * 4, (31, 1)], ids=str)
def test_a_step_of_up_to_32_rows_takes_at_most_240_launches(plan, spans):
    assert len(step_counts.count(plan, Case("", spans, len(spans))).launches) <= 240


def test_a_decoded_token_reads_each_weight_once_and_sends_under_a_kilobyte(plan):
    step, state = step_counts.count(plan, DECODE), 2 * plan.layout.slot_bytes
    assert plan.model.decode_bytes < step.bytes_read < plan.model.decode_bytes + state
    assert 0 < step.bytes_to_host < 1000


def test_the_kernels_have_blocks_enough_for_82_sms(plan):
    assert step_counts.count(plan, DECODE).blocks("delta_steps") >= 82
    launches = step_counts.count(plan, PREFILL).launches
    few = {each.label for each in launches if step_counts.blocks_of(each) < 82}
    assert few <= {"gather_rows", "pick"}  # which have only the one output's row


def test_decode_is_one_graph_launch_and_a_few_other_calls(plan):
    (cost,) = host_time.measure(plan, [DECODE])
    assert cost.driver_calls <= 6


@pytest.mark.full
def test_the_report_has_every_case_and_no_spills(capsys):
    if problem := missing():
        required.missing(problem)
    counts.main()
    lines = capsys.readouterr().out.splitlines()
    for case in CASES:
        counted, _ = (line.split(" | ") for line in lines if line.startswith(f"| {case.name} |"))
        assert int(counted[5]) >= 2 and counted[6] == "0"
