"""Scheduling, paging, prefix reuse, speculation and sampling: tokens in, tokens out."""

from pintpot.engine.engine import Engine, Handle
from pintpot.engine.request import Drafts, Event, Finish, Guide, Picture, Request, Sampling, Token
from pintpot.engine.speculation.options import Speculation
from pintpot.engine.stats import Stats

__all__ = [
    "Drafts",
    "Engine",
    "Event",
    "Finish",
    "Guide",
    "Handle",
    "Picture",
    "Request",
    "Sampling",
    "Speculation",
    "Stats",
    "Token",
]
