"""A variable that an imported file does not set comes from its caller, so a name keeps it.

`-m "$MODEL"` must not become an empty name, nor `$DIR/model.gguf` a file at the root. Anywhere else
it is most likely optional, as in `$EXTRA_ARGS`, and counts as empty.
"""

from collections.abc import Iterable
from dataclasses import replace

from pintpot.migrate.flags.adapt import PATHS
from pintpot.migrate.flags.table import TABLE
from pintpot.migrate.launch import UNSET, Launch, unset_note
from pintpot.options import lookup, values

GPUS = "CUDA_VISIBLE_DEVICES"  # which hides them all if it is empty


def kept_in_names(plain: Launch, marked: Launch) -> Launch:
    """These are one launch, read with its unset variables as empty, and as marks."""
    if _without_marks(marked.words) != _without_marks(plain.words):
        return plain  # a mark was taken for something else, such as a variable's value
    words: list[str] = []
    for word in marked.words:
        flag = word.partition("=")[0] if lookup.looks_like_flag(word) else "".join(words[-1:])
        is_model = not words and _starts_with_its_model(marked)
        if is_model or _takes_a_name(TABLE.by_name(flag)):
            words.append(word)
        elif (rest := UNSET.sub("", word)) or not word:
            words.append(rest)
    environ = plain.environ | {
        name: text
        for name, text in marked.environ.items()
        if name == GPUS or _takes_a_name(TABLE.by_variable(name))
    }
    kept = dict.fromkeys(UNSET.findall(" ".join([*words, *environ.values()])))
    notes = [note for note in plain.notes if note not in map(unset_note, kept)]
    notes += [f"${name} is not set in the file, so the command keeps it." for name in kept]
    return replace(plain, words=words, environ=environ, notes=notes) if kept else plain


def spelt(text: str) -> str:
    """With its marks as a shell has them."""
    return UNSET.sub(r"${\1}", text)


def _takes_a_name(found: lookup.FlagMatch | None) -> bool:
    if found is None:
        return False
    return found.flag.read in (values.text, values.required) or found.flag.key in PATHS


def _starts_with_its_model(launch: Launch) -> bool:
    """As `vllm serve $MODEL` does, and `vllm serve $OPTIONS model` does not."""
    first, *rest = launch.words
    is_alone = all(map(lookup.looks_like_flag, _without_marks(rest)[:1]))
    has_flag = lookup.looks_like_flag(first) or bool({"-m", "--model"} & {*rest})
    return launch.server != "llama.cpp" and is_alone and not has_flag


def _without_marks(words: Iterable[str]) -> list[str]:
    return list(filter(None, (UNSET.sub("", word) for word in words)))
