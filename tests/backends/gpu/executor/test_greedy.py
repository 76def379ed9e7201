"""`step_greedy` picks on the GPU what the host would pick from the logits."""

import numpy as np
import pytest

from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.cuda.launch import launch
from pintpot.core.step import greedy_tokens
from tests.backends.gpu.steps import CAPACITY, span


@pytest.mark.parametrize(
    "outputs",
    [(1, 0, 1), *(pytest.param(x, marks=pytest.mark.full) for x in [(3,), (0,), (12,)])],
    ids=str,
)
def test_it_gives_the_best_token_below_the_limit(start, tiny, outputs):
    backend = start(tiny("tiny", "q8_0", slice(3, 4)), CAPACITY)
    spans = [span(0, max(count, 1), slot, count) for slot, count in enumerate(outputs)]
    logits = backend.step(spans).copy()
    limit = int(logits[0].argmax()) if len(logits) else 5  # which leaves the best one out
    assert backend.step_greedy(spans, limit).tolist() == greedy_tokens(logits, limit).tolist()


def test_ties_and_logits_that_are_no_numbers(start, tiny):
    """Rows longer than the kernel's block, put where it reads them."""
    stage, limit = start(tiny("tiny", "q8_0", slice(3, 4)), CAPACITY)._stages[0], 300
    logits = np.zeros((6, 320), np.float32)
    logits[0, [70, 134, 200]] = 1  # the first of equals, whichever block and lane hold them
    logits[1, [299, 300]] = 1, 2
    logits[2, 150], logits[3, 7], logits[4], logits[5, 310] = np.nan, np.inf, -np.inf, np.nan
    host, x = stage.plan.host_output, Buffer("scratch", 0, "fp32")
    out = Buffer("scratch", logits.nbytes, "i32")
    stage.memory.view(host, *logits.shape)[:] = logits
    argmax = launch("sampling.argmax", (6,), x=x, out=out, limit=limit, stride=320, BLOCK=64)
    stage.device.load({argmax.kernel})
    for command in (Copy(x, host, logits.nbytes), argmax, Copy(host, out, 24)):
        stage.memory.bind(command)()
    stage.device.synchronize("compute")
    found = stage.memory.view(host, 6).view(np.int32).tolist()
    assert found == greedy_tokens(logits, limit).tolist() == [70, 299, -1, -1, -1, 0]
