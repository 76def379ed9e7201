"""Scheduling, paging, prefix reuse, speculation and sampling: tokens in, tokens out."""

from pintpot.engine.engine import Engine, Handle
from pintpot.engine.progress import Progress
from pintpot.engine.request import Finish, PromptImage, Request, Sampling, Token
from pintpot.engine.stats import Stats

__all__ = [
    "Engine",
    "Finish",
    "Handle",
    "Progress",
    "PromptImage",
    "Request",
    "Sampling",
    "Stats",
    "Token",
]
