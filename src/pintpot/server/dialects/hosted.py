"""Tools that only the API's vendor defines or runs, such as web search."""

from collections.abc import Sequence

from pintpot.errors import RequestError
from pintpot.server.dialects.conversation import ToolChoice
from pintpot.server.http.wire import Json


def without_hosted(names: Sequence[str], others: Sequence[Json], choice: ToolChoice) -> list[Json]:
    """System messages that tell the model what it lacks, so that it does not make up results.

    A request that depends on such a tool is refused. Codex lists them beside its own every time.
    """
    if not names or choice.mode == "none":
        return []
    listed = ", ".join(dict.fromkeys(names))
    if not others or (choice.allowed and set(choice.allowed) <= set(names)):
        raise RequestError(  # an agent shows this to its model
            f"This server cannot run {listed:.200}: it has no web search or other built-in tools, "
            "so trying again will not help. Use a tool that the client runs itself."
        )
    note = f"These tools are not available here: {listed}. Say so if the task needs one."
    return [{"role": "system", "content": note}]
