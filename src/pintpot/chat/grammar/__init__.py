"""Constrained decoding: JSON schemas, GBNF and tool calls, through llguidance."""
