"""The file of `pintpot doctor --report`. Only what is listed here goes in, so no secret can."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from pintpot.cli.streams import warn
from pintpot.errors import PintpotError
from pintpot.options import Options

_PACKAGES = "pintpot", "numpy", "triton", "torch", "nvidia-ml-py"
_VARIABLES = "CUDA_VISIBLE_DEVICES", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING"
_CHOICES = "device", "prefer", "cache_type_k", "cache_type_v", "split_mode", "spec_type"


class BugReport(logging.Handler):
    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(logging.WARNING)
        self.path, self._options = path, options
        self._log: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._log.append(message := record.getMessage())
        warn(message)  # with a handler, Python no longer prints it

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Keeps what the back ends log, such as a feature that the driver refuses."""
        logger = logging.getLogger("pintpot.backends")
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    def write(self, findings: Mapping[str, object], finished: bool) -> None:
        values = self._options.values()
        contents = {
            "finished": finished,
            **findings,
            "packages": {name: _version(name) for name in _PACKAGES},
            "cuda_driver": _driver_version(),
            "vulkan_drivers": _vulkan_drivers(findings),
            "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
            "model": Path(self._options.model).name,
            "settings": {
                name: value
                for name, value in values.items()
                if name in _CHOICES or isinstance(value, int | float)
            },
            "first_starts": _first_starts(),
            "log": self._log,
        }
        text = json.dumps(contents, indent=2, ensure_ascii=False)
        if (home := Path.home()) != home.parent:  # it holds the user's name
            text = text.replace(f"{home}/", "~/")
        try:
            self.path.write_text(text + "\n", "utf-8", "replace")
        except OSError as error:
            raise PintpotError(
                f"Cannot write {self.path} ({error.strerror}). Give --report another file."
            ) from None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver_version() -> int | None:
    from pintpot.backends.gpu.cuda import driver

    try:
        return driver.version(driver.load())
    except PintpotError:
        return None


def _first_starts() -> list[dict[str, object]]:
    from pintpot.backends.gpu.selfcheck.stamp import verdicts_in
    from pintpot.core.cache_dir import cache_dir

    return [verdict._asdict() for verdict in verdicts_in(cache_dir() / "kernels")]


def _vulkan_drivers(findings: Mapping[str, Any]) -> list[str]:
    from pintpot.backends.gpu.vulkan.physical import physical_devices

    gpus = (entry["card"] for entry in findings["cards"])
    return [physical_devices()[gpu["index"]].driver for gpu in gpus if gpu["api"] == "vulkan"]
