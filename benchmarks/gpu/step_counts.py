"""What a recorded step of Qwen3.6 asks of an NVIDIA GPU, and the speed that this predicts."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.commands import KernelLaunch
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.sampling_pass import FIRST_TURN
from pintpot.backends.gpu.executor.stage_plan import StagePlan, plan_stages
from pintpot.backends.gpu.executor.traffic import Traffic
from pintpot.core.ops import Model
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity, pages_for

CAPACITY = Capacity(pages_for(262_144) + 8, 4, 2080, 4, 32)


class Case(NamedTuple):
    name: str
    spans: tuple[int, ...]  # the tokens of each
    outputs: int


CASES = (
    Case("Decode", (1,), 1),
    Case("Checking 3 drafts", (4,), 4),
    Case("8 rows", (8,), 8),
    Case("9 rows", (3, 3, 3), 9),
    Case("16 rows", (4,) * 4, 16),
    Case("32 rows", (8,) * 4, 32),
    Case("Prefill of 512", (512,), 1),
    Case("Prefill of 2,048", (2048,), 1),
)


class Assumptions(NamedTuple):
    bandwidth: float  # the share of the rated one that kernels reach
    launch_seconds: float
    wait_seconds: float  # for a small part at the start of a launch


SLOW, FAST = Assumptions(0.85, 6e-6, 3e-6), Assumptions(0.9, 4e-6, 1.5e-6)


class StepCounts(NamedTuple):
    launches: Sequence[KernelLaunch]
    bytes_read: int  # of weights and recurrent state, with the context empty
    bytes_to_host: int

    @property
    def waits(self) -> int:
        """Small parts that the rest of their launch waits for."""
        each = (dict(launch.kernel.constants).get("AFTER", ()) for launch in self.launches)
        return sum(len(set(after) - {-1}) for after in each)

    def blocks(self, label: str) -> int:
        """The fewest that a launch, or a part of one, with this in its name has."""
        return min(
            _blocks(launch, index)
            for launch in self.launches
            for index, part in enumerate(launch.kernel.parts or [launch.kernel])
            if label in part.name
        )

    def seconds(self, rated_bandwidth: float, assumed: Assumptions) -> float:
        """For a step that memory bounds."""
        reading = self.bytes_read / (rated_bandwidth * assumed.bandwidth)
        starting = len(self.launches) * assumed.launch_seconds
        return reading + starting + self.waits * assumed.wait_seconds


def blocks_of(launch: KernelLaunch) -> int:
    return prod(launch.grid)


def _blocks(launch: KernelLaunch, part: int) -> int:
    if not launch.kernel.parts:
        return blocks_of(launch)
    end, start = (launch.arguments.get(f"ends.{index}", 0) for index in (part, part - 1))
    assert isinstance(end, int) and isinstance(start, int)
    return end - start


def plan_whole(model: Model, gpu: Gpu) -> StagePlan:
    (plan,) = plan_stages(model, CAPACITY, Placement((Share(gpu, len(model.mixers)),)), CUDA)
    return plan


def shape_of(case: Case) -> StepShape:
    return StepShape.of_counts(case.spans, case.outputs, CAPACITY)._replace(sampling=FIRST_TURN)


def count(plan: StagePlan, case: Case) -> StepCounts:
    commands = plan.record(shape_of(case))
    launches = [each for each in commands if isinstance(each, KernelLaunch)]
    unpadded = plan.record(shape_of(case)._replace(rows=sum(case.spans)))  # padding has no experts
    read = sum(each.weight_bytes for each in unpadded if isinstance(each, KernelLaunch))
    return StepCounts(launches, read, Traffic.of(commands).to_host)
