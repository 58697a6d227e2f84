"""The ways in which a policy leaves an episode unfinished."""

import enum
import traceback

# Of the errors with which agent libraries give up: the OpenAI client and Agents SDK, pydantic-ai and LangChain.
_OWN_LIMITS = {
    *("LengthFinishReasonError", "MaxTurnsExceeded", "UsageLimitExceeded", "GraphRecursionError"),
    *("ModelCallLimitExceededError", "ToolCallLimitExceededError"),
}
_USELESS_REPLIES = {
    *("ModelBehaviorError", "UnexpectedModelBehavior", "OutputParserException", "StructuredOutputError"),
    "UnfinishedError",  # ours
}
# They let pydantic's own error through.
_REPLY_PARSERS = ("openai.lib._parsing", "anthropic.lib._parse", "langchain_core.output_parsers")
# The words of our refusals, and of the OpenAI client when a stream of Responses ends at `max_output_tokens`.
_LIMIT_WORDS = ("(agent.max_turns)", "(agent.max_context_tokens)", "Didn't receive a `response.completed` event")


class LimitError(Exception):
    """The episode is out of turns or context."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class UnfinishedError(Exception):
    """An agent function raises it if the model stopped short of any reward."""


class Unfinished(enum.Enum):
    RAN_OUT = enum.auto()
    USELESS_REPLY = enum.auto()


def blame_policy(error: BaseException | None) -> Unfinished | None:
    """How the model made the agent raise, or None if it did not. Clients wrap our refusal, and keep its message."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        names, text = {kind.__name__ for kind in type(error).__mro__}, str(error)
        if names & _OWN_LIMITS or any(words in text for words in _LIMIT_WORDS):
            return Unfinished.RAN_OUT
        if names & _USELESS_REPLIES or ("ValidationError" in names and _came_from_parser(error)):
            return Unfinished.USELESS_REPLY
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return None


def _came_from_parser(error: BaseException) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_REPLY_PARSERS) for module in modules)
