"""Scheduling, paging, prefix reuse and sampling: tokens in, tokens out."""

from pintpot.engine.engine import Engine, Handle
from pintpot.engine.request import Event, Finish, Guide, Request, Sampling, Token
from pintpot.engine.stats import Stats

__all__ = ["Engine", "Event", "Finish", "Guide", "Handle", "Request", "Sampling", "Stats", "Token"]
