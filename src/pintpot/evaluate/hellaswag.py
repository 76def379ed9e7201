"""HellaSwag: which of four endings does the model find likeliest? Scored as llama.cpp does."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pintpot.chat import Tokenizer
from pintpot.errors import SettingsError
from pintpot.evaluate.estimates import Estimate, proportion
from pintpot.evaluate.scorer import Scorer, Tokens

ENDINGS = 4
_LINES = 2 + ENDINGS  # of a task in llama.cpp's form: the start, the right ending's index, endings


class Task(NamedTuple):
    start: str
    endings: Sequence[str]
    right: int


def read_tasks(text: str, name: str) -> list[Task]:
    """The original JSONL, or llama.cpp's text form."""
    if not text.strip():
        raise SettingsError(f"{name} is empty. Give HellaSwag's validation set.")
    lines = text.rstrip().lstrip("\n").split("\n")
    read = _from_json if text.lstrip().startswith("{") else _from_text
    try:
        return list(read(lines))
    except ValueError as error:
        raise SettingsError(f"Cannot read HellaSwag from {name}: {error}.") from None


def draw(tasks: Sequence[Task], count: int) -> list[Task]:
    """At random, and the same ones as llama-perplexity on Linux, so that scores compare."""
    if count >= len(tasks):
        return list(tasks)
    left, twister, drawn = list(tasks), np.random.RandomState(1), list[Task]()
    while len(drawn) < count:
        index, rest = divmod(int.from_bytes(twister.bytes(4), "little") * len(left), 2**32)
        if rest >= 2**32 % len(left):  # or some tasks would be likelier than others
            drawn.append(left.pop(index))
    return drawn


def encode(task: Task, tokenizer: Tokenizer) -> list[Tokens]:
    texts = (tokenizer.encode(f"{task.start} {ending}", special=False) for ending in task.endings)
    return [np.array(tokenizer.with_start(ids), np.int32) for ids in texts]


def measure(
    scorer: Scorer, tokenizer: Tokenizer, tasks: Sequence[Task], progress: Callable[[str], None]
) -> Estimate:
    right = 0
    for number, task in enumerate(tasks, 1):
        progress(f"HellaSwag task {number} of {len(tasks)}")
        texts = encode(task, tokenizer)
        means = [
            np.concatenate([block.of_actual() for block in ending]).mean()
            for ending in scorer.score_endings(texts, _shared(texts))
        ]
        right += int(np.argmax(means) == task.right)
    return proportion(right, len(tasks))


def _shared(texts: Sequence[Tokens]) -> int:
    """How many tokens all begin with, leaving each at least one to score."""
    most = min(map(len, texts)) - 1
    same = np.all([text[:most] == texts[0][:most] for text in texts], axis=0)
    return max(1, most if same.all() else int(same.argmin()))


def _from_text(lines: Sequence[str]) -> Iterator[Task]:
    if len(lines) % _LINES:
        raise ValueError(
            f"it is not JSONL, and its {len(lines)} lines are not tasks of {_LINES} lines each: "
            "the start, the right ending's index, and four endings"
        )
    for at in range(0, len(lines), _LINES):
        start, label, *endings = lines[at : at + _LINES]
        yield _task(start, endings, label, at + 1)


def _from_json(lines: Sequence[str]) -> Iterator[Task]:
    """Put into words by the rules of EleutherAI's lm-evaluation-harness, so that scores compare."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            start = (
                row["ctx"] if "ctx_b" not in row else f"{row['ctx_a']} {row['ctx_b'].capitalize()}"
            )
            start = f"{row['activity_label']}: {start}" if "activity_label" in row else start
            start, *endings = map(_tidy, [start, *row["endings"]])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError(f"line {number} is not an object with ctx and endings") from None
        yield _task(start, endings, row.get("label", ""), number)


def _tidy(text: str) -> str:
    """Without WikiHow's tags, such as [header]: the steps of that harness's `preprocess`."""
    text = text.strip().replace(" [title]", ". ")
    return re.sub(r"\[[^\][]*\]", "", text).replace("  ", " ")


def _task(start: str, endings: Sequence[str], label: Any, line: int) -> Task:
    if str(label).strip() not in map(str, range(ENDINGS)):
        raise ValueError(
            f"the task on line {line} has no label from 0 to 3. The test set has none: use the "
            "validation set"
        )
    if len(endings) != ENDINGS or not start.strip():
        raise ValueError(f"the task on line {line} needs a start and {ENDINGS} endings")
    return Task(start, endings, int(label))
