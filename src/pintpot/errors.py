"""The errors that a user can cause. Each message names the cause and the fix."""

IF_DAMAGED = (
    "If its SHA-256 is not the publisher's, this copy is corrupt. If it is, use another "
    "conversion of the model."
)
"""For a file that is whole but wrong, which fetching it once more would most likely not mend."""


class PintpotError(Exception):
    """Something the user can put right. Front ends print the message with no traceback."""


class ModelError(PintpotError):
    """The model cannot be found, fetched, read or run."""


class WeightsChangedError(ModelError):
    """A file was written to while its weights were in use, so nothing computed since is right."""

    def __init__(self, path: object, what: str) -> None:
        super().__init__(
            f"{path} {what} while it was in use, so pintpot has stopped using it. Start again once "
            "the file is whole. To replace a model that is in use, move the new file over it."
        )


class DeviceError(PintpotError):
    """A GPU or its driver failed, so nothing that it holds can be trusted, and the engine stops."""

    def __init__(self, cause: str) -> None:
        self.cause, self.summary = cause, f"The GPU failed: {cause}"
        super().__init__(
            f"{self.summary}. Start pintpot again. If this recurs, run `pintpot doctor --report`."
        )

    @staticmethod
    def raise_if_behind(error: BaseException | None) -> None:
        """For code that recovers from other errors, which may have been caused by this one."""
        while error:
            if isinstance(error, DeviceError):
                raise error from None
            error = error.__cause__


class SettingsError(PintpotError):
    """A setting is out of range, or asks for more than this machine has."""


class GpuStartError(SettingsError):
    """A GPU failed before it served anything, so another plan may still work."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause, self.remedy = cause, remedy


class GpuFullError(GpuStartError):
    """It has less memory to give than the plan expected."""


class GpuVisionError(GpuStartError):
    """It computes the vision encoder wrongly."""


class RequestError(PintpotError):
    """One request is malformed. The engine is unharmed."""


class ContextOverflowError(RequestError):
    """The prompt leaves no room for an answer."""

    def __init__(self, prompt_tokens: int, context_tokens: int, estimated: bool = False) -> None:
        # Coding agents match "maximum context length is N tokens" to start compacting.
        super().__init__(
            f"This model's maximum context length is {context_tokens} tokens, but the prompt has "
            f"{'about ' * estimated}{prompt_tokens} and the answer needs at least one. Shorten "
            "the prompt, or raise -c if the model allows more."
        )
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens


class UnavailableError(PintpotError):
    """Something outside pintpot got in the way. The same request may succeed later."""


class QueueFullError(PintpotError):
    """Too many requests are waiting. The same request may succeed later."""

    def __init__(self, max_queue: int) -> None:
        super().__init__(
            f"The queue is full: {max_queue} requests are waiting. Try again shortly, or raise "
            "--max-queue."
        )
        self.max_queue = max_queue
