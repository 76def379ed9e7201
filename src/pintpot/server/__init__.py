"""The HTTP server. The routes are in `dialects/`, `status.py`, `metrics.py` and `page/`."""
