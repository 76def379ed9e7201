"""Readers for the flags of other servers that say what ours say, in another shape."""

import json
import re
from urllib.parse import unquote

from pintpot.options import values
from pintpot.options.flag import NOT_NEEDED, REFUSED, UNSUPPORTED, Outcome, declined

_HUB_FILE = re.compile(
    r"https://(?:hf|huggingface)\.co/([^/]+/[^/]+)/(?:resolve|blob)/main/([^?]+)(?:\?.*)?"
)
GENERATION_KEYS = {
    "temperature": ("temperature", values.number),
    "top_k": ("top_k", values.whole),
    "top_p": ("top_p", values.number),
    "min_p": ("min_p", values.number),
    "presence_penalty": ("presence_penalty", values.number),
    "frequency_penalty": ("frequency_penalty", values.number),
    "repetition_penalty": ("repeat_penalty", values.number),
    "max_new_tokens": ("n_predict", values.whole),
}


def both_cache_types(text: str) -> Outcome:
    return Outcome({"cache_type_k": text.lower(), "cache_type_v": text.lower()})


def flash_attention(text: str) -> Outcome:
    values.on_off_auto(text)  # or `-fa model.gguf` would swallow a word in silence
    return declined(NOT_NEEDED, "flash attention is always on")


def load_mode(text: str) -> Outcome:
    mode = values.one_of("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")(text)
    locked = {"mlock": True} if "mlock" in mode else {}
    return Outcome({"mmap": mode == "auto" or "mmap" in mode, **locked})


def model_url(text: str) -> str | Outcome:
    if match := _HUB_FILE.fullmatch(text):
        return f"{match[1]}:{unquote(match[2])}"
    return declined(REFUSED, "pintpot downloads from Hugging Face only; give a file with -m")


def revision(text: str) -> Outcome:
    if text == "main":
        return declined(NOT_NEEDED, "pintpot takes the main branch")
    return declined(REFUSED, "pintpot takes the main branch; download that one and give its folder")


def caching(text: str) -> Outcome:
    if values.switch(text):
        return declined(NOT_NEEDED, "prompts are always cached, with snapshots placed for you")
    return Outcome(
        {"cache_disk": 0}, 'nothing is kept on disk; only "cache_prompt": false stops all reuse'
    )


def chat_template(text: str) -> str | Outcome:
    """vLLM takes a file here, and llama-server a name or the template itself."""
    if "{" not in text and re.search(r"[/\\.]", text):
        return values.text(text)
    return declined(UNSUPPORTED, "the model's own template is used; see --chat-template-file")


def reasoning_effort(text: str) -> str | Outcome:
    if text.lower() == "none":
        return "off"
    return declined(
        UNSUPPORTED, 'send it in a request, or use --chat-template-kwargs {"reasoning_effort": ...}'
    )


def moe_cache(text: str) -> int:
    named = {"on": -1, "auto": -1, "off": 0}
    return named[text.lower()] if text.lower() in named else values.mebibytes(text)


def generation_config(text: str) -> Outcome:
    found, unknown = {}, []
    for name, value in values.json_object(text).items():
        if name in GENERATION_KEYS:
            key, read = GENERATION_KEYS[name]
            found[key] = read(str(value))
        else:
            unknown.append(name)
    return Outcome(found, f"{UNSUPPORTED}: {', '.join(unknown)}" if unknown else "")


def origins(text: str) -> str:
    """vLLM takes a JSON list."""
    try:
        return ",".join(json.loads(text)) if text.startswith('["') else text
    except (ValueError, TypeError, RecursionError):
        raise values.WrongValueError('a list such as ["https://chat.example.com"]') from None


def first_name(text: str) -> str | Outcome:
    first, _, others = text.partition(",")
    if others:
        return Outcome({"alias": first}, f"only {first} is listed, but any name is answered")
    return first


def gpu_numbers(text: str) -> str:
    return ",".join(f"cuda{values.at_least(0)(part)}" for part in text.split(","))


def page(text: str) -> bool:
    """ik_llama.cpp names the page to serve."""
    return text.lower() not in (*values.OFF, "none")


def gibibytes(text: str) -> int:
    return values.size(text) // 2**20
