"""From options to a model on a running back end, and from that to its engine."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import cast

from pintpot import backends, vision
from pintpot.backends import cpu
from pintpot.backends.cpu import repacking
from pintpot.core.config import BackendConfig, VisionConfig, WeightsConfig
from pintpot.core.ops import Model
from pintpot.core.placement import Placement
from pintpot.core.step import Backend
from pintpot.core.tensor import Tensor, materialize, size_of
from pintpot.core.units import amount
from pintpot.engine import Engine
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import backing_files, copy_to_ram
from pintpot.formats.mapped_file import FileWatcher
from pintpot.loader import load_model, open_checkpoint, open_headers, resolve_model, with_mtp
from pintpot.loader.local import has_mtp
from pintpot.options import Options
from pintpot.plan import vision_memory
from pintpot.plan.fallback import start_or_fall_back
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.inventory import take_inventory
from pintpot.plan.planner import plan_to_run, this_machine
from pintpot.plan.resolve import Plan
from pintpot.runtime.saved_prompts import cache_folder, keep_saved_kv_types


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint  # as stored
    model: Model
    plan: Plan
    backend: Backend
    watch: FileWatcher  # of the files that the weights are still read from
    encoder: vision.VisionEncoder | None = None

    def start_engine(self, banned_tokens: Iterable[int] = ()) -> Engine:
        """Close it before the back end: closing saves the cache."""
        speed = self.plan.fit.speed
        folder = cache_folder(self.plan.disk_cache, self.checkpoint, self.backend)
        try:
            return Engine(
                self.backend,
                self.plan.engine,
                banned_tokens,
                cache_folder=folder,
                watch=self.watch,
                prefill_rate=speed.prefill if speed else 0.0,
            )
        except BaseException:
            if folder:
                folder.close()
            raise

    def close(self) -> None:
        self.backend.close()
        if self.encoder:
            self.encoder.close()


def load_backend(options: Options, outputs: int = 0) -> Loaded:
    """Find, read and plan the model, and start its back end and its vision encoder.

    `outputs` is the rows of logits that a step needs room for, if more than decoding does.
    """
    options.validate()  # before a download that may take an hour
    path = resolve_model(options.model)
    machine = this_machine(options)
    checkpoint = open_headers(path)  # nothing is copied until it is known to fit
    model = load_model(checkpoint)
    checkpoint = with_mtp(options.model, options.speculation, checkpoint, download=True)
    found = vision_memory.find(options, checkpoint, download=True)
    encoder_files = backing_files(vision.encoder_tensors(found.model) if found.model else ())

    def plan_on(asked: Options, machine: Machine) -> Plan:
        def plan_with(given: Options) -> Plan:
            return plan_to_run(given, checkpoint, model, machine, outputs, found)

        return keep_saved_kv_types(asked, checkpoint, len(model.mixers), plan_with)

    def start(plan: Plan) -> Loaded:
        encoder = found.model if plan.vision.enabled else None
        with ExitStack() as undo:
            with FileWatcher([*checkpoint.files, *encoder_files]).checking():
                loaded = _start(checkpoint, plan, encoder, undo)
            undo.pop_all()
        return loaded

    return start_or_fall_back(options, machine, plan_on, start)


def _start(
    checkpoint: Checkpoint, plan: Plan, vision_model: vision.VisionModel | None, undo: ExitStack
) -> Loaded:
    weights, on = plan.weights, plan.backend
    checkpoint, running = _bring_in(checkpoint, weights, on)
    model = load_model(running, weights.mtp)
    encoder_tensors = vision.encoder_tensors(vision_model) if vision_model else []
    if weights.mlock:
        in_ram = _in_ram(running, model, on.placement)
        in_ram += [] if plan.vision.on_gpu else encoder_tensors
        plan = plan.with_warnings(*plan.warnings, *_lock(in_ram, weights))
    backend = backends.create_backend(
        model, on.capacity, on.device, on.threads, on.placement, pin=weights.resident
    )
    undo.callback(backend.close)
    if weights.preload:
        backend.preload()
    if weights.copy_head:
        cast(cpu.CpuBackend, backend).copy_head()
    if not on.placement and backend.recurrent and weights.resident:
        for slot in range(1, on.capacity.slots):  # now, and not in the middle of an answer
            backend.copy_slot(0, slot)
    if encoder := _start_encoder(vision_model, plan.vision, on) if vision_model else None:
        undo.callback(encoder.close)
    in_use = [*(running.tensors.values() if weights.mmap else ()), *encoder_tensors]
    return Loaded(checkpoint, model, plan, backend, FileWatcher(backing_files(in_use)), encoder)


def _start_encoder(
    model: vision.VisionModel, config: VisionConfig, on: BackendConfig
) -> vision.VisionEncoder:
    gpu = on.placement.shares[-1].gpu if config.on_gpu else None
    device = on.device if gpu or not on.placement else "cpu"
    tokens = vision.TokenRange(config.min_tokens, config.max_tokens)
    return vision.start_encoder(model, tokens, device, on.threads, gpu)


def _bring_in(
    stored: Checkpoint, weights: WeightsConfig, on: BackendConfig
) -> tuple[Checkpoint, Checkpoint]:
    """Make the copies that RAM is to hold. Returns the weights as stored, and as they are run."""
    if not (weights.mmap or on.placement) and _runs_as_stored(stored, weights):
        whole = open_checkpoint(stored.path, mmap=False)
        whole = whole.with_hyperparameters(weights.hyperparameters)
        return replace(whole, files=stored.files), whole
    stored = stored.with_hyperparameters(weights.hyperparameters)
    tensors = _in_ram(stored, load_model(stored, weights.mtp), on.placement)
    materialize(tensors)  # a GPU's share is copied only while it is uploaded
    copies = repacking.repack_routers(tensors) if weights.repack_routers else {}
    copies |= repacking.repack_iq3_s(tensors, on.threads) if weights.repack_iq3_s else {}
    if not weights.mmap:
        mapped = [t for t in tensors if t.name not in copies and not t.data.flags.owndata]
        copies |= {tensor.name: copy_to_ram(tensor) for tensor in mapped}
    return stored, replace(stored, tensors={**stored.tensors, **copies})


def _runs_as_stored(checkpoint: Checkpoint, weights: WeightsConfig) -> bool:
    """Whether all of the file is run, unchanged. A folder may hold a vision encoder too."""
    is_all_used = checkpoint.path.is_file() and weights.mtp == has_mtp(checkpoint)
    is_joined = checkpoint.mtp_file or any(each.lazy for each in checkpoint.tensors.values())
    return is_all_used and not (is_joined or weights.repack_iq3_s)


def _lock(tensors: list[Tensor], weights: WeightsConfig) -> list[str]:
    """A warning, if they could not be locked."""
    if not weights.resident:
        return ["--mlock does nothing, because the weights do not all fit in memory."]
    try:
        cpu.lock(tensor.data for tensor in tensors)
    except OSError as error:
        return [
            f"--mlock could not lock {amount(size_of(tensors))} ({error.strerror or error}), so "
            "the weights may be paged out. Raise the limit: `ulimit -l unlimited`, "
            "LimitMEMLOCK=infinity under systemd, or `--ulimit memlock=-1` under Docker."
        ]
    return []


def _in_ram(checkpoint: Checkpoint, model: Model, placement: Placement) -> list[Tensor]:
    inventory = take_inventory(checkpoint, model)
    return inventory.in_ram(len(inventory.layers) - placement.gpu_layers, placement.cpu_moe_layers)
