"""Parses generated text into reasoning, content and tool calls, as it streams."""
