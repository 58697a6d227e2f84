"""The built-in reward for maths problems, on Math-Verify."""

from collections.abc import Sequence
from typing import Any

from megatron_grpo.rewards.gold import GOLD_COLUMNS, has_value
from megatron_grpo.rewards.maths.comparing import are_equal
from megatron_grpo.rewards.maths.marks import final_answers
from megatron_grpo.rewards.text import Completions, opens_thinking, text_of, without_thinking


def math_answer(
    prompts: Sequence[Any] | None = None,
    completions: Completions = (),
    completion_ids: Sequence[Sequence[int]] | None = None,
    answer: Sequence[Any] | None = None,
    *,
    rendered_prompts: Sequence[str] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 if the completion's final answer equals the gold one, 0 if not, and None if the row has no gold answer.

    Each may be a bare value, or a whole solution that ends in `\\boxed{x}`, `Answer: x` or `#### x`.
    """
    present = [column for column in map((columns | {"answer": answer}).get, GOLD_COLUMNS) if column is not None]
    if not present:
        names = ", ".join(name for name in columns if name != "finish_reasons") or "only prompts"
        raise ValueError(f"needs the column 'answer' (or 'solution', or 'ground_truth'); the data has {names}")
    contexts = rendered_prompts or prompts or [""] * len(completions)
    texts = [text_of(completion, with_thinking=True) for completion in completions]
    return [
        _score(without_thinking(text, opens_thinking(context)), next(filter(has_value, row), []))
        for text, context, *row in zip(texts, contexts, *present, strict=True)
    ]


def _score(completion: str, gold: Any) -> float | None:
    texts = [without_thinking(str(one)) for one in (gold if isinstance(gold, list) else [gold]) if has_value(one)]
    golds = [answer for text in texts for answer in final_answers(text, is_gold=True)]
    return float(any(are_equal(one, given) for given in final_answers(completion) for one in golds)) if golds else None
