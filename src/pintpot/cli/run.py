"""`pintpot run`: the answer alone on stdout; reasoning and notices on stderr."""

import argparse
import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pintpot.cli.flags import sampling_from
from pintpot.cli.streams import notice, output, read_text, warn
from pintpot.errors import RequestError, SettingsError
from pintpot.options import Options

if TYPE_CHECKING:
    from pintpot.runtime import Runtime

Message = dict[str, Any]

MAX_TEXT_BYTES = 32 << 20  # as for a request
_QUIET_SECONDS = 3.0
_CLOSE_SECONDS = 1.0
_WAITING = "pintpot: waiting for standard input to end. If there is none, add < /dev/null."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="show the model this PNG, JPEG or WebP file; repeat it for several",
    )


def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.chat.images import NO_VISION, user_message

    images = [_read_image(name) for name in args.image]
    system, prompt = _system(args), _prompt(args)
    with _running(options, args) as runtime:
        if images and not runtime.has_vision:
            raise SettingsError(NO_VISION)
        if prompt is None:
            _chat(runtime, system, images, args.n_predict)
        else:
            _answer(runtime, [*system, user_message(prompt, images)], args.n_predict)
    return 0


@contextmanager
def _running(options: Options, args: argparse.Namespace) -> Iterator["Runtime"]:
    """The model, loaded with notices and stopped without a long wait."""
    from pintpot.runtime import start

    runtime = start(options, sampling_from(args))
    try:
        warn(*runtime.plan.warnings)
        yield runtime
    finally:
        closer = threading.Thread(target=runtime.close, daemon=True)
        closer.start()
        closer.join(_CLOSE_SECONDS)
        if closer.is_alive() and sys.exc_info()[0] is KeyboardInterrupt:
            os._exit(130)  # a step cannot be cut short, and can take a minute
        closer.join()


def _system(args: argparse.Namespace) -> list[Message]:
    texts = [args.system_prompt_file and _read(args.system_prompt_file), args.system_prompt]
    return [{"role": "system", "content": _joined(texts)}] if any(texts) else []


def _prompt(args: argparse.Namespace) -> str | None:
    """The question comes last, so that another about the same text finds that in a cache."""
    texts = [_read(name) for name in [args.file] if name and name != "-"]
    if args.prompt is None and args.file is None:
        is_piped = not sys.stdin.isatty()
    else:  # nohup leaves a device there that cannot be read
        is_piped = args.file == "-" or not stat.S_ISCHR(os.fstat(0).st_mode)
    if is_piped:
        waiting = threading.Timer(_QUIET_SECONDS, notice, [_WAITING])
        waiting.daemon = True
        waiting.start()
        try:
            texts.append(_read("-"))
        finally:
            waiting.cancel()
    if args.prompt is None and texts and not any(text.strip() for text in texts):
        name = args.file if args.file not in (None, "-") else "Standard input"
        raise SettingsError(f"{name} is empty. Pipe a prompt in, or give one with -p.")
    return _joined([*texts, args.prompt]) if texts else args.prompt


def _read(name: str) -> str:
    return read_text(name, MAX_TEXT_BYTES, "Give a part of it.")


def _joined(texts: list[str | None]) -> str:
    *before, last = [text for text in texts if text and text.strip()] or [""]
    return "".join(text.rstrip("\r\n") + "\n\n" for text in before) + last


def _read_image(name: str) -> bytes:
    """It is decoded once now, so that a bad one waits for neither the model nor a question."""
    from pintpot.vision import TokenRange
    from pintpot.vision.decoding import decode
    from pintpot.vision.media import read_file

    data = read_file(Path(name))
    try:
        decode(data, TokenRange(1, 1), 1)
    except RequestError as error:
        raise RequestError(f"--image {name}: {error}") from None
    return data


def _chat(
    runtime: "Runtime", system: list[Message], images: list[bytes], max_tokens: int | None
) -> None:
    """`images` go with the first message."""
    from pintpot.chat.images import user_message

    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    notice(
        f"Chatting with {runtime.name}. /clear starts afresh, Ctrl-C stops an answer, Ctrl-D quits."
    )
    history: list[Message] = []
    while (line := _ask()) is not None:
        if line == "/clear":
            history, images = [], []
        elif line:
            messages = [*history, user_message(line, [] if history else images)]
            try:
                history = [*messages, _answer(runtime, system + messages, max_tokens)]
            except KeyboardInterrupt:
                notice("\n(stopped; that turn is forgotten)")
            except RequestError as error:
                notice(f"pintpot: {error}")


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ").strip()
        notice("> ", end="")
        return input().strip()
    except EOFError:
        notice("")
        return None


def _answer(runtime: "Runtime", messages: list[Message], max_tokens: int | None) -> Message:
    from pintpot.chat import Conversation
    from pintpot.runtime import Done, TextRequest

    content = reasoning = ""
    cut_by = None
    request = TextRequest(Conversation(messages), max_tokens=max_tokens)
    with closing(runtime.stream(request)) as events:
        with _showing_progress(runtime):
            first = next(events)
        for event in chain([first], events):
            if isinstance(event, Done):
                if event.finish.reason == "length":
                    cut_by = (
                        "-n" if event.finish.generated_tokens == max_tokens else "the context, -c"
                    )
                break
            if event.reasoning:
                notice(_dim(event.reasoning), end="")
            reasoning += event.reasoning
            if reasoning and event.content and not content:
                notice("\n")
            output(event.content)
            content += event.content
    if content:
        output("\n")
    elif reasoning:
        notice("")
    if cut_by:
        notice(f"(The answer was cut short by {cut_by}.)")
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}


@contextmanager
def _showing_progress(runtime: "Runtime") -> Iterator[None]:
    """Of a long prompt, on one line of a terminal, which is blank again afterwards."""
    from pintpot.engine import reports

    def show() -> None:
        width = 0
        while sys.stderr.isatty() and not ended.wait(1 if width else reports.QUIET_SECONDS):
            for progress in runtime.progress():
                if progress.reading:
                    text = reports.reading(progress)[: shutil.get_terminal_size().columns - 1]
                    notice(f"\r{text:{width}}", end="")
                    width = max(width, len(text))
        if width:
            notice(f"\r{'':{width}}\r", end="")

    ended, thread = threading.Event(), threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _dim(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text
