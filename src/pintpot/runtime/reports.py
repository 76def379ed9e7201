"""A request's progress and its outcome, in words. They never quote the prompt."""

from pintpot.engine import Finish


def summary(finish: Finish) -> str:
    text = f"answered with {finish.generated_tokens} tokens"
    if finish.generated_tokens > 1 and finish.generation_seconds:  # the first came with the prompt
        text += f", {(finish.generated_tokens - 1) / finish.generation_seconds:.1f} a second"
    for source, drafts in finish.drafts.items():
        if drafts.drafted:
            rate = drafts.accepted / drafts.drafted
            text += f"; {drafts.accepted} of {drafts.drafted} {source} drafts accepted ({rate:.0%})"
    return text
