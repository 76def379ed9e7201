"""The models of `pintpot serve`: the one that -m names, or else all that are on this machine."""

import argparse
import gc
import logging
import math

from pintpot.cli.first_model import NO_MODELS, has_or_gets_model
from pintpot.cli.flags import sampling_from
from pintpot.cli.streams import notice, warn
from pintpot.core.units import amount
from pintpot.errors import SettingsError
from pintpot.options import Options
from pintpot.runtime import Runtime
from pintpot.runtime.catalog import Entry, LocalModels, OneModel
from pintpot.runtime.runtime import check_settings, start
from pintpot.runtime.switcher import Switcher

log = logging.getLogger(__name__)


def open_models(options: Options, args: argparse.Namespace) -> Switcher:
    sampling = sampling_from(args)
    idle = math.inf if args.sleep_idle_seconds is None else args.sleep_idle_seconds

    def load(entry: Entry) -> Runtime:
        """By its path, so that nothing is downloaded."""
        runtime = start(options.with_values(model=str(entry.path), alias=entry.name), sampling)
        log.info("%s", runtime.plan.fit.brief())
        for warning in runtime.plan.warnings:
            log.warning("warning: %s", warning)
        gc.freeze()  # a full collection over all that has been loaded takes 50 ms
        return runtime

    if options.model:
        runtime = start(options, sampling)
        _announce(runtime)
        return Switcher(OneModel(runtime, load), runtime, idle, runtime.plan.engine.max_queue)
    _refuse_flags_of_one_model(options)
    check_settings(options, sampling)
    if not has_or_gets_model(options):
        notice(NO_MODELS)
    if folder := options.disk_cache.slot_save_path:
        notice(f"Prompts are kept in {folder}. --cache-disk 0 keeps none.")
    return Switcher(LocalModels(load), None, idle, options.values()["max_queue"])


def _announce(runtime: Runtime) -> None:
    notice(runtime.plan.fit.brief())
    if limit := runtime.stats().disk.limit_bytes:
        notice(
            f"Prompts are kept in {runtime.plan.disk_cache.folder}, up to {amount(limit)}. "
            "--cache-disk 0 keeps none."
        )
    warn(*runtime.plan.warnings)


def _refuse_flags_of_one_model(options: Options) -> None:
    for flag, value in (
        ("--alias", options.alias),
        ("--mmproj", options.vision.mmproj),
        ("--spec-draft-model", options.speculation.spec_draft_model),
    ):
        if value:
            raise SettingsError(f"{flag} is for one model. Name that with -m, or leave {flag} out.")
