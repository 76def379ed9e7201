"""A post may give a command in pieces: a block of code with only flags belongs to one nearby."""

from dataclasses import replace

from pintpot.migrate.launch.commands import names_a_model
from pintpot.migrate.launch.records import Evidence, Launch


def joined(blocks: list[list[Launch]]) -> list[Launch]:
    """What each block holds, in order. Flags alone go to the command before, or else the next."""
    found: list[Launch] = []
    for block in blocks:
        if found and _is_flags(block) and _absorb(found[-1], block[0]):
            continue
        if found and _is_flags(block):  # as good as the command before, so --pick offers both
            block[0].evidence = found[-1].evidence
        if block and _is_flags(found) and _absorb(block[0], found[0]):
            found.clear()
        found += block
    return found


def with_prose(in_blocks: list[Launch], in_prose: list[Launch]) -> list[Launch]:
    """`in_prose` was read from the sentences, and perhaps from the blocks once more."""
    named = [launch for launch in in_prose if launch.evidence < Evidence.FLAGS]
    if not (named and _is_flags(in_blocks)):
        new = [each for each in in_prose if not any(_holds(old, each) for old in in_blocks)]
        return in_blocks + new
    if any(_holds(launch, in_blocks[0]) for launch in named) or _absorb(named[-1], in_blocks[0]):
        return named
    return [*named, replace(in_blocks[0], evidence=named[-1].evidence)]  # so --pick offers both


def _is_flags(launches: list[Launch]) -> bool:
    return [launch.evidence for launch in launches] == [Evidence.FLAGS]


def _holds(launch: Launch, part: Launch) -> bool:
    is_within = "\0".join(["", *part.words, ""]) in "\0".join(["", *launch.words, ""])
    return part.evidence == Evidence.FLAGS and is_within


def _absorb(command: Launch, flags: Launch) -> bool:
    """False if each has a model, since they are then alternatives."""
    if names_a_model(command.words) and names_a_model(flags.words):
        return False
    command.words = [*command.words, *flags.words]
    command.notes = [
        *command.notes,
        *flags.notes,
        f"The block of flags at {flags.name} is included.",
    ]
    return True
