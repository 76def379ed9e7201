"""What lending the KV cache's free pages gives Qwen3.6 on an RTX 3060 of 8 GB, with RAM."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks import report
from benchmarks.routing import caches
from benchmarks.routing.trace import Choices
from pintpot.core.ops import Model
from pintpot.loader import load_model, open_headers
from pintpot.options import Options
from pintpot.plan.fit import Fit
from pintpot.plan.hardware.host import Hardware
from pintpot.plan.planner import profile_model, this_machine
from pintpot.plan.search import routing
from pintpot.plan.search.ranking import TYPICAL_BANDWIDTH
from pintpot.plan.solve import find_fit
from tools import standin

CARD, CORES, RAM = "RTX 3060 8GB", 8, 32 << 30
DEPTHS = (8192, 32768, 262144)
QWEN_SHARE = 8 / 256
TEXTS = ("code", "prose", "mixed")


def plan_card(folder: Path, card: str = CARD) -> tuple[Model, Fit]:
    """The default plan for a UD-IQ4_XS stand-in, whose file in `folder` takes almost no room."""
    path = standin.write(folder / f"{card}.gguf", "full", "ud_iq4_xs", sparse=True)
    options, checkpoint = Options.of(str(path), gpu=(card,), ram=RAM), open_headers(path)
    machine = this_machine(options, imagined=True, hardware=Hardware(CORES, RAM))
    model = load_model(checkpoint)
    profile = profile_model(options, checkpoint, model, CORES)
    return model, find_fit(options, profile, machine, TYPICAL_BANDWIDTH)


def table(fit: Fit, found: Mapping[str, Choices], experts: int) -> str:
    """Each trace is cut to the share of experts that Qwen3.6 uses, and cached as planned."""
    assert fit.predictor
    top = max(1, round(QWEN_SHARE * experts / found[TEXTS[0]].shape[1]))
    rows = []
    for depth in DEPTHS:
        for layout in (fit.layout._replace(lends_pages=False), fit.layout):
            share = fit.predictor.cached_share(layout, depth)
            size = int(share * experts)
            replayed = (caches.ours(found[name][..., :top], experts, size).hits for name in TEXTS)
            rates = share, *replayed, routing.hit_rate(share, QWEN_SHARE)
            speed = 1 / fit.predictor.decode_seconds(layout, depth)
            lends = "yes" if layout.lends_pages else "no"
            rows.append([f"{depth:,}", lends, *(f"{rate:.1%}" for rate in rates), f"{speed:.0f}"])
    hits = [f"Hits, {name}" for name in (*TEXTS, "predicted")]
    return report.markdown(["Context", "Lending", "Cached", *hits, "Predicted tokens/s"], rows)
