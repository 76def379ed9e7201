"""`pintpot run`: the answer alone on stdout; reasoning and notices on stderr."""

import argparse
import io
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from pintpot.errors import RequestError, SettingsError
from pintpot.settings import Settings

if TYPE_CHECKING:
    from pintpot.runtime import Runtime

Message = dict[str, str]


def run(settings: Settings, args: argparse.Namespace) -> int:
    from pintpot.cli.running import running

    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    prompt = args.prompt
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read()
        if not prompt.strip():
            raise SettingsError("Standard input is empty. Pipe a prompt in, or give one with -p.")
    with running(settings, args, interrupted=130) as runtime:
        if prompt is None:
            _chat(runtime, args.n_predict)
        else:
            _answer(runtime, [{"role": "user", "content": prompt}], args.n_predict)
    return 0


def _chat(runtime: "Runtime", max_tokens: int | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    _say(
        f"Chatting with {runtime.name}. /clear starts afresh, Ctrl-C stops an answer, Ctrl-D quits."
    )
    history: list[Message] = []
    while (line := _ask()) is not None:
        if line == "/clear":
            history = []
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, _answer(runtime, asked, max_tokens)]
            except KeyboardInterrupt:
                _say("\n(stopped; that turn is forgotten)")
            except RequestError as error:
                _say(f"pintpot: {error}")


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ").strip()
        _say("> ", end="")
        return input().strip()
    except EOFError:
        _say("")
        return None


def _answer(runtime: "Runtime", messages: list[Message], max_tokens: int | None) -> Message:
    from pintpot.chat import Conversation
    from pintpot.runtime import Done, TextRequest

    content = reasoning = ""
    cut_short = False
    asked = TextRequest(Conversation(messages), max_tokens=max_tokens)
    with closing(runtime.stream(asked)) as events:
        for event in events:
            if isinstance(event, Done):
                cut_short = event.finish.reason == "length"
                break
            if event.reasoning:
                _say(_dim(event.reasoning), end="")
            reasoning += event.reasoning
            if reasoning and event.content and not content:
                _say("\n")
            print(event.content, end="", flush=True)
            content += event.content
    if content:
        print(flush=True)
    elif reasoning:
        _say("")
    if cut_short:
        limit = "-n" if max_tokens is not None else "the context, -c"
        _say(f"(The answer was cut short by {limit}.)")
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _dim(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text
