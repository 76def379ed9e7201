"""Messages for the hub's HTTP errors: what each means, and what the user can do about it."""

import re
from collections.abc import Mapping

_TOKEN = "set HF_TOKEN to a token from huggingface.co/settings/tokens"


def explain_status(subject: str, status: int, headers: Mapping[str, str]) -> str:
    """`subject` is the repository or the file that was asked for."""
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    has_token = "authorization" in build_hf_headers()
    match status:
        case 401 if has_token:
            return (
                f"The hub did not accept your token for {subject} (HTTP 401): it has expired, or "
                f"is mistyped. To replace it, {_TOKEN}. A public model needs none: unset HF_TOKEN "
                "and run `hf auth logout`."
            )
        case 401:  # without a token, it will not tell these apart
            return (
                f"The hub will not show {subject} (HTTP 401): it does not exist, or is private or "
                f"gated. Check the spelling, or {_TOKEN}."
            )
        case 403:
            return (
                f"The hub denies access to {subject} (HTTP 403). If the model is gated, accept its "
                "terms on its page, and set HF_TOKEN to a token that may read gated models."
            )
        case 404:
            return (
                f"{subject} is neither a path here nor on the hub (HTTP 404). Check the spelling; "
                "for a private model, set HF_TOKEN to a token that may read it."
            )
        case 429:
            who = "your account" if has_token else "this network address"
            more = "" if has_token else f" For a higher limit, {_TOKEN}."
            return (
                f"The hub has had too many requests from {who}, and withholds {subject} for now "
                f"(HTTP 429). Run the same command {_when(headers)}.{more}"
            )
    return f"The hub refused {subject} (HTTP {status}). Check HF_ENDPOINT and any proxy."


def _when(headers: Mapping[str, str]) -> str:
    """The hub counts requests in windows of five minutes, and says how much of one is left."""
    left = re.search(r"\br=0; *t=(\d{1,6})\b", headers.get("ratelimit", ""))
    seconds = left or re.fullmatch(r"(\d{1,6})", headers.get("retry-after", ""))
    return f"in {seconds[1]} seconds" if seconds else "in five minutes"
