"""The tool and the reward of `megatron-grpo train tools_quickstart`."""

from typing import Any


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first integer.
        b: The second integer.
    """
    return int(a) * int(b)


def number_only(completions: list[list[dict[str, Any]]], answer: list[str]) -> list[float]:
    """1 for a last reply that is just the product. One that holds it among other words gets its share of the text."""
    replies = [messages[-1]["content"].strip() for messages in completions]
    return [len(gold) / len(reply) if gold in reply else 0.0 for reply, gold in zip(replies, answer, strict=True)]
