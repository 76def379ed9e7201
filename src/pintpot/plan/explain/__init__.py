"""A plan in words and as JSON: its reasons, its warnings, and why there is none."""
