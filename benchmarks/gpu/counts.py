"""What can be known of the NVIDIA back end's speed without a GPU.

    python -m benchmarks.gpu.counts

It records Qwen3.6's steps for UD-IQ4_XS, compiles them for sm_86, and prints Markdown tables.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.gpu import bookkeeping, host_time, step_counts
from benchmarks.gpu.occupancy import Resources, resources
from benchmarks.gpu.step_counts import CASES, FAST, SLOW, Case, StepCounts
from benchmarks.routing.small_card import CARD, DEPTHS, plan_card
from pintpot.backends.gpu.cuda.compiler import CompileTarget, compile_kernels
from pintpot.backends.gpu.cuda.launch import TritonKernel
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS
from pintpot.plan.fit import Fit
from pintpot.plan.hardware import catalogue

CARDS = "RTX 3060", "RTX 3090", "RTX 5090"


def compiled(steps: Sequence[StepCounts]) -> dict[TritonKernel, Resources]:
    kernels = {launch.kernel for step in steps for launch in step.launches}
    binaries = compile_kernels(kernels, CompileTarget("cuda", 86))
    return {kernel: resources(binary, kernel.warps) for kernel, binary in binaries.items()}


def predicted(case: Case, step: StepCounts, card: str, fit: Fit) -> str:
    """Rows a second: from the counts where memory alone sets the speed, else by the planner."""
    spec, rows = catalogue.look_up(card), sum(case.spans)
    assert spec and fit.predictor
    if rows > MATVEC_ROWS or fit.layout.cpu_moe:
        return f"{rows / fit.predictor.prefill_seconds(fit.layout, 0, rows):,.0f}"
    low, high = (rows / step.seconds(spec.gb_per_second * 1e9, each) for each in (SLOW, FAST))
    return f"{low:,.0f}-{high:,.0f}"


def kernel_table(step: StepCounts, used: dict[TritonKernel, Resources]) -> str:
    rows = {}
    for launch in step.launches:
        own = used[launch.kernel]
        sizes = step_counts.blocks_of(launch), own.warps, own.registers, own.shared_bytes
        rows[launch.label] = [f"{n:,}" for n in (*sizes, own.spilled_bytes, own.blocks_per_sm)]
    header = ["Launch", "Blocks", "Warps", "Registers", "Shared bytes", "Spills", "Blocks to an SM"]
    return report.markdown(header, [[label, *cells] for label, cells in rows.items()])


def cache_table(fit: Fit) -> str:
    assert fit.predictor
    rows = []
    for depth in DEPTHS:
        *costs, hits = bookkeeping.measure(min(depth, fit.layout.ctx_size - 1024))
        cells = [f"{1e3 * seconds:.3f} ms, {calls:.2f} calls" for seconds, calls in costs]
        speed = 1 / fit.predictor.decode_seconds(fit.layout, depth)
        rows.append([f"{depth:,}", *cells, f"{hits:.0%}", f"{speed:.0f}"])
    header = ["Context", "On the step's path", "Beside the head", "Hits", "Predicted tokens/s"]
    return report.markdown(header, rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fits = {card: plan_card(Path(folder), card) for card in (*CARDS, CARD)}
        (gpu,) = catalogue.imagine(["RTX 3090"], [])
        plan = step_counts.plan_whole(fits["RTX 3090"][0], gpu)
        steps = [step_counts.count(plan, case) for case in CASES]
        used, costs = compiled(steps), host_time.measure(plan, CASES)
    counted, speeds = [], []
    for case, step, cost in zip(CASES, steps, costs, strict=True):
        own = [used[launch.kernel] for launch in step.launches]
        counted.append([
            case.name,
            f"{len(step.launches)}",
            f"{step.waits}",
            f"{step.bytes_read / 1e9:.2f}",
            f"{step.bytes_to_host:,}",
            f"{min(each.blocks_per_sm for each in own)}",
            f"{sum(each.spilled_bytes for each in own)}",
            f"{1e3 * cost.seconds:.2f} ms, {cost.driver_calls:.0f} calls",
        ])  # fmt: skip
        speeds.append([case.name, *(predicted(case, step, c, fits[c][1]) for c in CARDS)])
    header = ["Step", "Launches", "Waits", "GB read", "Bytes to the host"]
    header += ["Blocks to an SM, at least", "Spills", "Host time"]
    sections = {
        "Counted for an RTX 3090; host time measured here": report.markdown(header, counted),
        "Predicted rows a second, at depth 0": report.markdown(["Step", *CARDS], speeds),
        f"The expert cache on an {CARD}, with made-up routing": cache_table(fits[CARD][1]),
        "Decode's kernels": kernel_table(steps[0], used),
        "Prefill's kernels, for 512 tokens": kernel_table(steps[-2], used),
    }
    print(*(f"## {title}\n\n{table}" for title, table in sections.items()), sep="\n\n")


if __name__ == "__main__":
    main()
