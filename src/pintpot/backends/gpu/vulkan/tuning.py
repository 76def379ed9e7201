"""Times each family's variants on a layer of Qwen3.6's shape, once for each GPU and driver."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pintpot.backends.gpu.commands import KernelLaunch
from pintpot.backends.gpu.executor.backend import GpuBackend
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.selfcheck.models import RandomModel, RandomWeights
from pintpot.backends.gpu.selfcheck.run import TOLERANCE
from pintpot.backends.gpu.vulkan.driver import OUT_OF_MEMORY, VulkanError
from pintpot.backends.gpu.vulkan.physical import PhysicalDevice
from pintpot.backends.gpu.vulkan.pipelines import device_folder
from pintpot.backends.gpu.vulkan.variants import FAMILY_OF, PLAIN, Variant, Variants, candidates
from pintpot.core.ops import Experts, FeedForward, Floats
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity, Span, pages_for
from pintpot.core.tensor import Tensor
from pintpot.errors import DeviceError, GpuStartError

log = logging.getLogger(__name__)

HIDDEN, HEADS, EXPERTS, PROMPT, DEPTH = 2048, 16, 32, 256, 4096
"""With two experts for each token, each expert meets 16 of the prompt's."""

ROWS = 5
"""Of logits from each kind of step. A near tie may send one of them to another expert."""

Trial = tuple[Floats, dict[str, float]]
"""The logits of a prompt and of decode, as [2, ROWS, vocabulary], and each family's time."""


def tuned(device: PhysicalDevice, gpu: Gpu, platform: Callable[[Variants], Platform]) -> Variants:
    from filelock import FileLock

    folder = device_folder(device)
    with ExitStack() as stack:
        with suppress(OSError):  # another process would spoil the times, and see our markers
            stack.enter_context(FileLock(folder / ".lock"))
        if kept := _read(folder / "variants.json", device):
            return kept
        log.info("Timing the kernels of %s. This is done once.", device.name)
        model = _model()

        def run(variants: Variants) -> Trial | None:
            return _unless_fatal(folder, variants, lambda: _trial(model, gpu, platform(variants)))

        if not (chosen := choose(device, run)):
            log.warning(
                "Timing the kernels of %s has failed, so it runs its plainest ones, and is SLOWER. "
                "To try again, delete %s.",
                device.name,
                folder,
            )
            return PLAIN
        with suppress(OSError):
            (folder / "variants.json").write_text(json.dumps(chosen._asdict()))
        return chosen


def _unless_fatal(folder: Path, variants: Variants, trial: Callable[[], Trial]) -> Trial | None:
    """A trial that crashes the driver or loses the GPU leaves a marker, and no trial of the same
    feature is run again."""
    method, width = next((each for each in variants if each != PLAIN[0]), PLAIN[0])
    marker = folder / (f"trying-subgroups-of-{width}" if method == "floats" else f"trying-{method}")
    if marker.exists():
        return None
    with suppress(OSError):
        marker.touch()
    is_fatal = False
    try:
        return trial()
    except DeviceError as error:
        if isinstance(error, VulkanError) and error.function == "CreateComputePipelines":
            return None
        if isinstance(error, VulkanError) and error.code in OUT_OF_MEMORY:
            raise
        is_fatal = True
        remedy = "The next start will leave out the kernels that it was timing."
        raise GpuStartError(error.summary, remedy) from error
    finally:
        if not is_fatal:
            with suppress(OSError):
                marker.unlink()


def _read(path: Path, device: PhysicalDevice) -> Variants | None:
    try:
        kept = {name: Variant(*each) for name, each in json.loads(path.read_bytes()).items()}
        known = all(each in [*candidates(device, name), PLAIN[0]] for name, each in kept.items())
        return Variants(**kept) if known else None
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def choose(device: PhysicalDevice, run: Callable[[Variants], Trial | None]) -> Variants | None:
    """The fastest of each family that agrees with the plainest kernels. None if those fail."""
    if not (plain := run(PLAIN)):
        return None
    chosen = {}
    for family in Variants._fields:
        times = {}
        for variant in candidates(device, family):
            trial = run(PLAIN._replace(**{family: variant}))
            if trial and _agree(trial[0], plain[0]):
                times[variant] = trial[1][family]
            else:
                log.warning("%s fails %s as %s, so that is not used.", device.name, family, variant)
        chosen[family] = min(times, key=times.__getitem__, default=PLAIN[0])
    return Variants(**chosen)


def _agree(found: Floats, expected: Floats) -> bool:
    errors = np.linalg.norm(found - expected, axis=2) / np.linalg.norm(expected, axis=2)
    return bool((np.median(errors, axis=1) < TOLERANCE).all())


def _model() -> RandomModel:
    make = RandomWeights()

    def repeated(type_name: str, *shape: int) -> Tensor:
        """Drawing every weight would take longer than the timing."""
        part = make.tensor(type_name, 256, shape[-1])
        return replace(
            part, shape=shape, data=np.resize(part.data, (*shape[:-1], part.data.shape[1]))
        )

    gate, up = (repeated("Q4_K", EXPERTS, 512, HIDDEN) for _ in range(2))
    routed = FeedForward(gate, up, repeated("Q5_K", EXPERTS, HIDDEN, 512))
    return RandomModel(
        make.attention(HEADS, 2, 256, gated=True),
        [repeated("Q8_0", height, HIDDEN) for height in (512 * HEADS, 512, 512)],
        repeated("Q8_0", HIDDEN, 256 * HEADS),
        Experts(make.tensor("F32", EXPERTS, HIDDEN), 2, routed),
        head=repeated("Q6_K", 4 * HIDDEN, HIDDEN),
        embedding=repeated("Q8_0", 4 * HIDDEN, HIDDEN),
        norm=make.norm(HIDDEN),
    )


def _trial(model: RandomModel, gpu: Gpu, platform: Platform) -> Trial:
    """A family's time is the product of its times in a prompt's step and in a decode step."""
    pages = np.arange(pages_for(DEPTH + 1), dtype=np.int32)
    tokens, capacity = np.arange(PROMPT, dtype=np.int32), Capacity(len(pages), 1, PROMPT, 1, 8)
    plans = plan_stages(model, capacity, Placement((Share(gpu, 1),)), platform)
    times = dict.fromkeys(Variants._fields, 1.0)
    with closing(GpuBackend(model, capacity, plans, platform, 1)) as backend:
        (stage,) = backend._stages
        prompt = backend.step([Span(tokens, 0, pages, 0, ROWS)]).copy()
        decoded = [
            backend.step([Span(tokens[i : i + 1], PROMPT + i, pages, 0, 1)])[0].copy()
            for i in range(ROWS)
        ]
        for step in (tokens, tokens[:1]):
            spans = [Span(step, DEPTH - len(step), pages, 0, min(len(step), ROWS))]
            backend.step(spans)
            launches = plans[0].record(StepShape.of(spans, capacity))
            for family in times if len(step) == 1 else times.keys() - {"matvec"}:
                own = [
                    each
                    for each in launches
                    if isinstance(each, KernelLaunch)
                    and FAMILY_OF.get(each.kernel.name, "others") == family
                ]
                calls = [stage.memory.bind(each) for each in own * 4]
                times[family] *= stage.device.time(calls) if own else 1
    return np.array([prompt, decoded]), times
