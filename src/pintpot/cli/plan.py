"""`pintpot plan`: what `serve` would choose, and why."""

import argparse
import json
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from pintpot.cli.flags import as_served
from pintpot.cli.streams import output, warn
from pintpot.core.units import amount
from pintpot.hub.names import parse_hub_name
from pintpot.options import Options
from pintpot.plan.fit import MemoryUse, describe_growth, describe_speed
from pintpot.plan.planner import plan_for
from pintpot.plan.recommend import Recommendation, recommend
from pintpot.plan.resolve import Plan

BAR_WIDTH = 60
# A part's name, its symbol and its colour. Symbols tell parts apart where there is no colour.
_PARTS = {
    "weights": ("weights", "#", "blue"),
    "kv": ("KV", "=", "green"),
    "state": ("state", "s", "magenta"),
    "scratch": ("scratch", "~", "yellow"),
    "expert_cache": ("expert cache", "e", "cyan"),
    "prefix_cache": ("prefix cache", "p", "cyan"),
    "vision": ("vision", "v", "red"),
    "draft": ("draft", "d", "red"),
    "driver": ("driver", "+", "default"),
    "process": ("process", "+", "default"),
    "free": ("free", ".", "dim"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(options: Options, args: argparse.Namespace) -> int:
    options = as_served(options)
    options.validate()
    advice = _recommend(options)
    plan = advice.plan if advice else plan_for(options)
    if args.json:
        output(json.dumps(plan.summary() | _advice_summary(advice), indent=2) + "\n")
    else:
        console = Console(highlight=False, soft_wrap=True)
        with console.capture() as captured:
            for line in (*_describe_advice(advice), *_describe(plan, console.width)):
                console.print(Text(line) if isinstance(line, str) else line)
        output(captured.get())
    warn(*plan.warnings)
    return 0


def _recommend(options: Options) -> Recommendation | None:
    hub = parse_hub_name(options.model)
    if hub is None or hub[1]:
        return None
    return recommend(options, hub[0])


def _advice_summary(advice: Recommendation | None) -> dict[str, object]:
    if advice is None:
        return {}
    quants = [asdict(quant) for quant in advice.quants]
    return {"download": {"model": advice.plan.model, "why": advice.why, "quants": quants}}


def _describe_advice(advice: Recommendation | None) -> Iterator[str]:
    if advice is None:
        return
    model = advice.plan.model
    yield f"Download {model.partition(':')[2]}: {advice.why}."
    yield f"    pintpot serve -m {shlex.quote(model)}\n"
    width = max(len(quant.name) for quant in advice.quants)
    for quant in advice.quants:
        yield f"  {quant.name:{width}} {quant.bytes / 1e9:6.1f} GB  {quant.verdict or ''}".rstrip()
    yield ""


def _describe(plan: Plan, columns: int) -> Iterator[str | Text]:
    yield f"Plan for {plan.model}, with the context full\n"
    ram, *gpus = plan.fit.memories
    for memory in (*gpus, ram):
        yield from _describe_memory(memory, columns)
    if plan.fit.cache_growth:
        yield f"{describe_growth(plan.fit.cache_growth)}\n"
    names = max(len(reason.setting) for reason in plan.fit.reasons)
    choices = max(len(reason.choice) for reason in plan.fit.reasons)
    for reason in plan.fit.reasons:
        choice = Text(f"{reason.choice:{choices}}", "bold")
        yield Text.assemble(f"{reason.setting:{names}}  ", choice, f"  {reason.why}")
    if plan.fit.speed:
        yield from ("", *describe_speed(plan.fit.speed))
        yield f"Predicted, not measured: from {plan.fit.speed.basis}."
    elif plan.fit.paged_out:
        yield "\nSpeed cannot be predicted: it will depend on the disk."


def _describe_memory(memory: MemoryUse, columns: int) -> Iterator[str | Text]:
    sizes = memory.parts | {"free": memory.available - memory.peak}
    yield Text.assemble(
        (memory.name, "bold"), f": {amount(memory.peak)} of {amount(memory.available)}"
    )
    bar, legend, total = Text("  ["), [], 0
    for part, (name, symbol, colour) in _PARTS.items():
        if size := sizes.get(part):
            total += size
            end = round(BAR_WIDTH * total / memory.available) + 3
            bar.append(symbol * (end - len(bar)), colour)
            legend.append(f"{symbol} {name} {amount(size)}".replace(" ", "\0"))
    yield bar + "]"
    for line in textwrap.wrap("   ".join(legend), max(columns, 40) - 2):
        yield "  " + line.replace("\0", " ")
    yield ""
