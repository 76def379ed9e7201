"""Turns a run's records into a summary that fits on one screen."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.gpu.work import OURS, RIVAL, Record, Work
from benchmarks.report import spread

KERNEL_ROWS = 10
LIMIT = 4900  # characters


def summary(work: Work, records: Sequence[Record]) -> str:
    facts: dict[str, Record] = {OURS: {}, RIVAL: {}}
    for record in _of(records, "facts"):
        facts[record["engine"]] |= record
    lines = [
        f"{work.model.rpartition('/')[2]} on {work.device}, -c {work.ctx_size}, KV "
        f"{work.cache_type_k}/{work.cache_type_v}"
        + (f", within {work.vram / 2**30:g} GiB" if work.vram else "")
        + ". Median (lowest-highest).",
        *speeds(records),
    ]
    if work.depths[-1]:
        lines.append(f"{OURS} reaches a depth by copying a page of real keys and values.")
    for engine, known in facts.items():
        if "peak_ram" in known:
            vram, ram = known["peak_vram"] / 2**30, known["peak_ram"] / 2**30
            lines.append(f"Peak of {engine}: {vram:.2f} GiB of VRAM, {ram:.2f} GiB resident.")
    if starts := [f"{r['startup']:.1f} s" for r in _of(records, "facts") if "startup" in r]:
        lines.append(f"Start-up of {OURS}: {', then '.join(starts)}.")
    if "backend" in facts[OURS]:
        lines.append(json.dumps(facts[OURS]["backend"])[:300])
    lines += [f"FAILED {r['engine']}: {_gist(r['message'])}" for r in _of(records, "error")]
    profiles = {(r["measure"], r["depth"]): r for r in _of(records, "kernels")}.values()
    for rows in range(KERNEL_ROWS, -1, -1):
        tables = [line for r in profiles for line in kernels(r, facts[OURS]["bandwidth"], rows)]
        if len(text := "\n".join(lines + tables)) <= LIMIT:
            break
    return text[:LIMIT]


def speeds(records: Sequence[Record]) -> list[str]:
    """Turns are pooled. The rival is shown at whichever of its flags did best in that row."""
    pooled: dict[tuple[str, str, int], dict[tuple[str, str], list[float]]] = {}
    for r in _of(records, "samples"):
        cell = pooled.setdefault((r["measure"], r["unit"], r["depth"]), defaultdict(list))
        cell[r["engine"], r.get("flags", "")] += r["values"]
    rows = [["", "Depth", OURS, RIVAL, "Ratio", "Its flags"]]
    for (measure, unit, depth), cell in pooled.items():
        ours = cell.pop((OURS, ""), [])
        (_, flags), theirs = max(cell.items(), key=lambda c: median(c[1]), default=(("", ""), []))
        ratio = f"{median(ours) / median(theirs):.2f}" if ours and theirs else ""
        rows.append([f"{measure}, {unit}", str(depth), _text(ours), _text(theirs), ratio, flags])
    if not any(row[3] for row in rows[1:]):
        rows = [row[:3] for row in rows]
    return list(_aligned(rows)) if pooled else []


def kernels(record: Record, bandwidth: float, limit: int) -> Iterator[str]:
    ranked = sorted(record["kernels"], key=lambda kernel: -kernel["seconds"])
    groups = [(kernel["name"][:32], [kernel]) for kernel in ranked[:limit]]
    groups += [(f"{len(ranked) - limit} more", ranked[limit:])] if ranked[limit:] else []
    heading = f"{record['measure']} at {record['depth']}"
    rows = [[heading, "Launches", "us", f"Of {bandwidth / 1e9:.0f} GB/s"]]
    for name, group in [*groups, ("All", ranked)]:
        launches, seconds, size = (
            sum(kernel[key] for kernel in group) for key in ("launches", "seconds", "bytes")
        )
        share = f"{size / seconds / bandwidth:.0%}" if size and seconds and bandwidth else ""
        rows.append([name, f"{launches:.0f}", f"{seconds * 1e6:.0f}", share])
    yield ""
    yield from _aligned(rows)


def progress(record: Record) -> str | None:
    if record["kind"] == "error":
        return f"{record['engine']} failed: {record['message']}"
    if record["kind"] != "samples":
        return None
    name = f"{record['engine']} {record.get('flags', '')}".strip()
    return f"{name}: {record['measure']} at {record['depth']}: {_text(record['values'])}"


def _of(records: Sequence[Record], kind: str) -> list[Record]:
    return [record for record in records if record["kind"] == kind]


def _text(values: Sequence[float]) -> str:
    return spread(values, 0 if median(values) >= 100 else 1) if values else ""


def _gist(message: str) -> str:
    first, *rest = message.strip().splitlines() or [""]
    return " ... ".join([first[:200], *(line[:100] for line in rest[-1:])])


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        yield "  ".join([first.ljust(widths[0]), *cells]).rstrip()
