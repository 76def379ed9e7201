"""Caches as the first release left them: under another name, and with no label."""

from contextlib import contextmanager

from pintpot.engine.prefix_cache import folder, labels


@contextmanager
def as_first_released(monkeypatch, root, name):
    with monkeypatch.context() as patch:
        patch.setattr(folder, "folder_name", lambda owner: name)
        yield
    (root / name / labels.NAME).unlink()
