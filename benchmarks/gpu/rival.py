"""llama.cpp's turn, through llama-bench and llama-batched-bench, at the best flags found."""

import os
import re
import site
import subprocess
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median

from benchmarks.compare.engines import BenchError
from benchmarks.gpu import process
from benchmarks.gpu.work import DECODE, STREAM_PROMPT, STREAMS, Record, Work, prefill, samples
from pintpot.loader import open_checkpoint

BENCH, BATCHED = "llama-bench", "llama-batched-bench"


@dataclass(frozen=True)
class Flags:
    ubatch: int
    cpu_moe: int = 0
    mmap: bool = True

    def __str__(self) -> str:
        return f"-ub {self.ubatch} -ncmoe {self.cpu_moe}" + ("" if self.mmap else " no mmap")


@dataclass(frozen=True)
class Choices:
    """What to try."""

    folder: Path
    depths: list[int]
    ubatches: list[int]
    cpu_moe: int | None = None  # None: the fewest that fit
    mmap: str = "best"  # or on, or off; it matters only with experts in RAM


class Rival:
    def __init__(
        self, work: Work, choices: Choices, emit: Callable[[Record], None], deadline: float
    ) -> None:
        self._work = work
        self._choices = choices
        self._emit = emit
        self._deadline = deadline
        self._environment = environment(choices.folder)
        self._speeds: dict[str, dict[Flags, float]] = defaultdict(dict)  # at depth 0, by measure

    def take_turn(self) -> None:
        """Choose flags at depth 0. Only the winners go deeper, since they must read a prompt."""
        work, depths = self._work, self._choices.depths
        candidates = self._candidates()
        prompts = work.prompts if "prefill" in work.sections else []
        n_gen = work.n_gen if "decode" in work.sections else 0
        also_mapped = self._choices.mmap == "best" and not all(flags.mmap for flags in candidates)
        if len(candidates) == 1 and not also_mapped:
            self._bench(candidates, depths, prompts, n_gen)
        else:
            for cpu_moe in sorted({flags.cpu_moe for flags in candidates}):
                alike = [flags for flags in candidates if flags.cpu_moe == cpu_moe]
                self._bench(alike, [0], prompts, n_gen)
            if also_mapped and not (best := self._best(DECODE, candidates)).mmap:
                self._bench([replace(best, mmap=True)], [0], prompts, n_gen)
            self._go_deep(candidates, [depth for depth in depths if depth], prompts, n_gen)
        if "streams" in work.sections:
            self._two_streams(self._best(DECODE, candidates))

    def _go_deep(
        self, candidates: list[Flags], depths: list[int], prompts: list[int], n_gen: int
    ) -> None:
        reader = self._best(prefill(self._work.prompts[-1]), candidates)
        writer = self._best(DECODE, candidates)
        # Decode does not depend on -ub, but a smaller one can leave room for more experts.
        apart = writer.cpu_moe < reader.cpu_moe
        self._bench([reader], depths, prompts, 0 if apart else n_gen)
        if apart:
            self._bench([writer], depths, [], n_gen)

    def _best(self, measure: str, candidates: list[Flags]) -> Flags:
        speeds = self._speeds[measure]
        if speeds:
            return max(speeds, key=speeds.__getitem__)
        return min(candidates, key=lambda flags: (flags.cpu_moe, -flags.ubatch))

    def _candidates(self) -> list[Flags]:
        found = []
        for ubatch in self._choices.ubatches:
            cpu_moe = self._choices.cpu_moe
            if cpu_moe is None and (cpu_moe := self._fit(ubatch)) is None:
                self._emit({"kind": "facts", f"-ub {ubatch}": "does not fit"})
                break  # nor will a larger one
            mode = self._choices.mmap
            found.append(Flags(ubatch, cpu_moe, mode == "on" or (mode == "best" and not cpu_moe)))
        if not found:
            raise BenchError("it does not fit, even with every expert in RAM")
        return found

    def _fit(self, ubatch: int) -> int | None:
        """Measure the GPU with no experts on it and the whole context, then add layers of them."""
        free = process.gpu_memory()[1]
        cap = self._work.vram or free
        if self._work.vram and not free:
            raise BenchError("its VRAM cannot be measured here, so give --rival-cpu-moe")
        if not free or cap > 2 * Path(self._work.model).stat().st_size:
            return 0
        layers = self._expert_bytes
        command = self._batched(Flags(ubatch, len(layers)), min(ubatch, self._work.prompts[-1]))
        try:
            peak = self._run([*command, "-npl", "1", "-ntg", "16"], lambda _: None)
        except BenchError as error:
            if not re.search("out ?of ?(device)?memory", str(error), re.IGNORECASE):
                raise
            return None
        self._emit({"kind": "facts", f"-ub {ubatch}, VRAM with no experts": peak.vram})
        return fewest_cpu_layers(layers, cap - peak.vram)

    @cached_property
    def _expert_bytes(self) -> list[int]:
        sizes = Counter[int]()
        for name, tensor in open_checkpoint(Path(self._work.model)).tensors.items():
            if match := re.match(r"blk\.(\d+)\.ffn_\w+_exps", name):
                sizes[int(match[1])] += tensor.data.nbytes
        return [sizes[layer] for layer in range(max(sizes, default=-1) + 1)]

    def _bench(self, alike: list[Flags], depths: list[int], prompts: list[int], n_gen: int) -> None:
        """`alike` differ only in -ub, so the model is loaded once."""
        if not depths or not (prompts or n_gen):
            return
        command = self._command(BENCH, alike[0], [flags.ubatch for flags in alike])
        command += ["-p", _joined(prompts or [0]), "-n", str(n_gen), "-d", _joined(depths)]
        command += ["-r", str(self._work.rounds), "-o", "jsonl"]

        def note(test: Record) -> None:
            flags = replace(alike[0], ubatch=test["n_ubatch"])
            measure = prefill(test["n_prompt"]) if test["n_prompt"] else DECODE
            record = samples(measure, test["n_depth"], test["samples_ts"])
            self._emit(record | {"flags": str(flags), "build": test["build_commit"]})
            if not test["n_depth"]:
                self._speeds[measure][flags] = median(test["samples_ts"])

        self._attempt(command, note)

    def _two_streams(self, flags: Flags) -> None:
        """With the whole context allocated, so this run gives the memory to compare."""
        speeds: list[float] = []
        command = [*self._batched(flags, STREAM_PROMPT), "-ntg", str(self._work.n_gen)]
        # The first run warms up. The last is spare: llama.cpp may exit before its log is flushed.
        command += ["-npl", _joined([2] * (self._work.rounds + 2))]
        peak = self._attempt(command, lambda test: speeds.append(test["speed_tg"]))
        if peak and (timed := speeds[1 : 1 + self._work.rounds]):
            self._emit(samples(STREAMS, 0, timed) | {"flags": str(flags)})
            self._emit({"kind": "facts", "peak_vram": peak.vram, "peak_ram": peak.ram})
        elif peak:
            self._emit({"kind": "error", "message": f"{BATCHED} printed no result"})

    def _batched(self, flags: Flags, prompt: int) -> list[str]:
        command = self._command(BATCHED, flags, [flags.ubatch])
        command += ["-c", str(self._work.ctx_size), "-npp", str(prompt)]
        return [*command, "--output-format", "jsonl"]

    def _command(self, program: str, flags: Flags, ubatches: list[int]) -> list[str]:
        work = self._work
        command = [str(self._choices.folder / program), "-m", work.model, "-ngl", "999"]
        command += ["-fa", "1", "-ctk", work.cache_type_k, "-ctv", work.cache_type_v]
        command += ["-b", str(max(2048, *ubatches)), "-ub", _joined(ubatches)]
        command += ["-ncmoe", str(flags.cpu_moe)]
        command += ["-t", str(work.threads)] if work.threads else []
        if flags.mmap:
            return command
        if "--load-mode" in self._help:
            return [*command, "--load-mode", "none"]
        return [*command, "--mmap", "0"] if program == BENCH else [*command, "--no-mmap"]

    @cached_property
    def _help(self) -> str:
        command = [str(self._choices.folder / BENCH), "--help"]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True).stdout

    def _run(self, command: list[str], note: Callable[[Record], object]) -> process.Peak:
        return process.run(command, note, self._deadline, self._environment, quiet=True)

    def _attempt(self, command: list[str], note: Callable[[Record], object]) -> process.Peak | None:
        try:
            peak = self._run(command, note)
        except (BenchError, OSError) as error:
            self._emit({"kind": "error", "message": f"{Path(command[0]).name}: {error}"})
            return None
        self._emit({"kind": "facts", "command": " ".join(command), "command_vram": peak.vram})
        return peak


def fewest_cpu_layers(expert_bytes: Sequence[int], spare: int) -> int | None:
    """--n-cpu-moe keeps the first layers' experts in RAM, so the last ones fill what is spare."""
    fitting = (n for n in range(len(expert_bytes) + 1) if sum(expert_bytes[n:]) <= spare)
    return next(fitting, None)


def environment(folder: Path) -> dict[str, str]:
    """Its own libraries first, and last the CUDA libraries that pip installs beside torch."""
    found = [path for root in site.getsitepackages() for path in Path(root).glob("nvidia/*/lib")]
    paths = [str(folder), os.environ.get("LD_LIBRARY_PATH", ""), *map(str, sorted(found))]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def _joined(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))
