"""Guided decoding: structured output through llguidance, and the reasoning budget."""
