"""The HTTP API: one module for each dialect, each translating to the runtime's one request."""
