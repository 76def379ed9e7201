from tests.cli.conftest import parse

__all__ = ["parse"]
