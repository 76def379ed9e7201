"""HTTP plumbing that knows no route: sockets, TLS, access control, JSON and errors."""
