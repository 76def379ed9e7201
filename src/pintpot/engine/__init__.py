"""Scheduling, paging, prefix reuse and sampling: tokens in, tokens out."""

from pintpot.engine.engine import Engine, Handle
from pintpot.engine.request import Event, Finish, Request, Sampling, Token

__all__ = ["Engine", "Event", "Finish", "Handle", "Request", "Sampling", "Token"]
