"""The CPU back end's importance matrices, against the inputs that the reference multiplies."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.cpu.weights import ImportanceTensor
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend, ops
from pintpot.core.ops import Experts, FeedForward
from tests.backends.gpu.steps import CAPACITY, feed


@pytest.mark.parametrize(("kind", "tolerance"), [("F32", 1e-3), ("TQ4_1S", 0.05)])
def test_each_matrix_and_expert_sums_the_squares_of_its_own_inputs(monkeypatch, kind, tolerance):
    make = RandomWeights()
    model = make.model(make.attention(1, 1, 32, False), kind)
    moe = model.feed_forward
    routed, shared = (
        FeedForward(*map(ImportanceTensor.of, block.matrices))
        for block in (moe.routed, moe.shared.block)
    )
    router, head = ImportanceTensor.of(moe.router), ImportanceTensor.of(model.head)
    experts = Experts(router, 2, routed, replace(moe.shared, block=shared))
    model = replace(model, feed_forward=experts)
    model.head = head

    inputs, matmul = defaultdict(list), ops._matmul

    def recording_matmul(x, matrix, *expert):
        inputs[matrix, *expert].append(x)
        return matmul(x, matrix, *expert)

    monkeypatch.setattr(ops, "_matmul", recording_matmul)
    for backend in (ReferenceBackend(model, CAPACITY), CpuBackend(model, CAPACITY, 2)):
        feed(backend, [200, 5, 1])

    assert routed.down.uses.sum() == 2 * 206
    for matrix in (router, head, *routed.matrices, *shared.matrices):
        for index, (squares, uses) in enumerate(zip(matrix.squares, matrix.uses, strict=True)):
            x = np.concatenate(inputs[(matrix, index) if len(matrix.shape) == 3 else (matrix,)])
            assert uses == len(x)
            np.testing.assert_allclose(squares, (x * x).sum(axis=0), rtol=tolerance)
