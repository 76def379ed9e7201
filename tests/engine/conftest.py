from tests.support.engines import make_engine, real_engine

__all__ = ["make_engine", "real_engine"]
