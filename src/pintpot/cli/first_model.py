"""Offering a model to someone who has none."""

from pintpot.cli.streams import notice, warn
from pintpot.cli.terminal import can_ask, confirm, file_size
from pintpot.errors import PintpotError
from pintpot.hub.names import MAIN_REPO
from pintpot.hub.repository import ask_hub
from pintpot.loader.details import runnable_models
from pintpot.options import Options
from pintpot.plan.pull import pull
from pintpot.plan.recommend import recommend_from

NO_MODELS = (
    f"There are no models on this machine yet. `pintpot pull {MAIN_REPO}` downloads the best "
    "file for it, and `pintpot pull demo` a small one."
)


def has_or_gets_model(options: Options) -> bool:
    """Nothing is downloaded without a yes, and the hub is asked only on a terminal."""
    if runnable_models():
        return True
    if not can_ask():
        return False
    notice("There are no models on this machine yet. Finding the best one for it...")
    try:
        name, offer = _best(options)
        if wanted := confirm(f"{offer} Download it?"):
            pull(name, options)
        return wanted
    except PintpotError as error:
        warn(str(error))
        return False


def _best(options: Options) -> tuple[str, str]:
    advice = recommend_from(ask_hub(MAIN_REPO), options)
    if advice is None or advice.plan.fit.paged_out:
        return "demo", f"No file of {MAIN_REPO} fits in memory here. The demo model is under 1 GB."
    name = advice.plan.model
    size = next(quant.bytes for quant in advice.quants if name.endswith(f":{quant.name}"))
    return name, f"{name} ({file_size(size)}) is {advice.why}."
