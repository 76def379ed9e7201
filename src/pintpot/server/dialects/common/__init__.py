"""The request fields and response parts that several dialects share."""
