"""The ways in which a policy leaves an episode unfinished."""

import enum

# Of the errors with which agent libraries give up: the OpenAI client and Agents SDK, pydantic-ai and LangChain.
_OWN_LIMITS = {
    *("LengthFinishReasonError", "MaxTurnsExceeded", "UsageLimitExceeded", "GraphRecursionError"),
    *("ModelCallLimitExceededError", "ToolCallLimitExceededError"),
}
_USELESS_REPLIES = {"ModelBehaviorError", "UnexpectedModelBehavior", "OutputParserException", "StructuredOutputError"}


class LimitError(Exception):
    """The episode is out of turns or context."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Unfinished(enum.Enum):
    RAN_OUT = enum.auto()
    USELESS_REPLY = enum.auto()


def blame_policy(error: BaseException | None) -> Unfinished | None:
    """None unless the agent raised because of what the model did. Clients wrap our refusal, and keep its message."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        names, text = {kind.__name__ for kind in type(error).__mro__}, str(error)
        if names & _OWN_LIMITS or "(agent.max_turns)" in text or "(agent.max_context_tokens)" in text:
            return Unfinished.RAN_OUT
        if names & _USELESS_REPLIES:
            return Unfinished.USELESS_REPLY
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return None
