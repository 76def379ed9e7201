"""What all dialects share of HTTP: access, JSON, errors and streaming."""
