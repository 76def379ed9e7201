"""Speculative decoding: proposers draft the next few tokens, and one step verifies them all."""
