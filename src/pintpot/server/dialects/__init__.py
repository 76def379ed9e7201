"""One module for each API, which translates it to the runtime's one request."""
