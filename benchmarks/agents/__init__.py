"""`make agent-eval`: a small coding agent does checked tasks, through each API of each server."""
