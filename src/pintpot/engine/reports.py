"""A request's progress and its outcome, in words. They never quote the prompt."""

from pintpot.core.units import duration
from pintpot.engine.progress import Progress
from pintpot.engine.request import Finish

QUIET_SECONDS = 2.0  # a shorter wait needs no word


def reading(progress: Progress) -> str:
    done, total = progress.processed - progress.cached, progress.total - progress.cached
    text = f"reading the prompt: {done:,} of {total:,} new tokens ({100 * done // total}%)"
    left = progress.seconds_left
    return f"{text}, about {duration(left)} left" if left else text


def summary(finish: Finish, reuse: str, processed: int) -> str:
    """`reuse` is what `explain` said, if it ever started. `processed` counts cached tokens too."""
    if not reuse:
        return f"prompt of {finish.prompt_tokens} tokens: it ended in the queue"
    read, written = max(0, processed - finish.cached_tokens), finish.generated_tokens
    parts = [reuse, f"read {read}{_speed(read, finish.prompt_seconds)}"]
    if processed < finish.prompt_tokens:
        parts.append("stopped before the end of the prompt")
    else:  # the first token came with the prompt
        parts.append(f"wrote {written}{_speed(written - 1, finish.generation_seconds)}")
    for source, drafts in finish.drafts.items():
        if drafts.drafted:
            rate = drafts.accepted / drafts.drafted
            parts.append(
                f"{drafts.accepted} of {drafts.drafted} {source} drafts accepted ({rate:.0%})"
            )
    return "; ".join([*parts, *["it failed"] * (finish.reason == "error")])


def _speed(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f} tokens/s" if tokens > 0 and seconds else ""
