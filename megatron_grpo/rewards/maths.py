"""The built-in reward for maths problems, on Math-Verify."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from math_verify.errors import TimeoutException

from megatron_grpo.rewards.final_answer import FinalAnswer, final_answer
from megatron_grpo.rewards.forms import are_set_and_tuple, in_one_form
from megatron_grpo.rewards.gold import GOLD_COLUMNS
from megatron_grpo.rewards.meaning import words_disagree
from megatron_grpo.rewards.symbolic import are_equal, read_latex, read_prose
from megatron_grpo.rewards.text import Completions, opens_thinking, text_of, without_thinking
from megatron_grpo.rewards.words import as_text, delimit_formulas, value_of, without_unit

_NUMBER = re.compile(
    r"([-+]?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+))"
    r"(?:\s*(?:\\times|\\cdot|\*)\s*10\^\{?([-+]?[0-9]{1,3})\}?)?"
)
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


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
        _score(without_thinking(text, opens_thinking(context)), next(filter(None, map(_golds, row)), []))
        for text, context, *row in zip(texts, contexts, *present, strict=True)
    ]


def _golds(value: Any) -> list[FinalAnswer]:
    values = [one for one in (value if isinstance(value, list) else [value]) if one is not None and one == one]  # NaN
    return [gold for one in values if (gold := final_answer(without_thinking(str(one)))).text]


def _score(completion: str, golds: list[FinalAnswer]) -> float | None:
    given = final_answer(completion)
    readings = [given, FinalAnswer(given.parts)] if given.parts else [given]
    return float(any(_equal(gold, one) for gold in golds for one in readings if one.text)) if golds else None


def _equal(gold: FinalAnswer, given: FinalAnswer) -> bool:
    texts = as_text(gold.text), as_text(given.text)
    if texts[0] == texts[1] or (texts[0].lower() == texts[1].lower() and re.fullmatch("[A-Za-z]{2,}", texts[0])):
        return bool(texts[0])
    if gold.choice == texts[1].strip("()") or given.choice == texts[0].strip("()"):
        return True
    if words_disagree(gold.text, given.text):
        return False
    wanted, found = _values(gold, given)
    ours, theirs = (_number(value.removesuffix(r"\%")) for value in (wanted, found))
    if ours is not None and theirs is not None:
        if ours == theirs or Fraction(ours) * _scale(gold.text) == Fraction(theirs) * _scale(given.text):
            return True
        if r"\%" not in wanted + found:
            return False
    if are_set_and_tuple(wanted, found):
        return False
    if not (gold.is_prose or given.is_prose):
        wanted, found = in_one_form(wanted, found)
    try:
        return are_equal(_parse(gold, wanted), _parse(given, found))
    except TimeoutException:
        return False


def _values(gold: FinalAnswer, given: FinalAnswer) -> tuple[str, str]:
    """In LaTeX, without units. Empty for prose."""
    wanted, found = ("" if one.is_prose else value_of(one.text) or "" for one in (gold, given))
    if re.fullmatch(r"[-\d.,]+ +\S+", wanted) and not gold.text.endswith("$"):  # "2 m" has a unit, "$2 m$" a variable
        wanted = without_unit(wanted)
    if not re.search(r"(?<![\\A-Za-z])[A-Za-z]", wanted):
        found = without_unit(found)
    if all(re.fullmatch(r"[^%]*\\%", one) for one in (wanted, found)):  # Math-Verify reads no fraction as a percentage
        return wanted.removesuffix(r"\%"), found.removesuffix(r"\%")
    return wanted, found


def _number(latex: str) -> Decimal | None:
    match = _NUMBER.fullmatch(latex.replace("{,}", ",").strip())
    return Decimal(f"{match[1].replace(',', '')}e{match[2] or 0}") if match else None


def _scale(text: str) -> int:
    """`2 million` is 2,000,000, and also 2, as the question may ask how many millions."""
    word = re.search(rf"\d[^a-z\d]*(?:text\W+)?({'|'.join(_SCALES)})\b", text)
    return _SCALES[word[1]] if word else 1


def _parse(answer: FinalAnswer, latex: str) -> list[Any]:
    if answer.is_prose:
        return read_prose(delimit_formulas(answer.text))
    return read_latex(latex if (number := _number(latex)) is None else format(number, "f"))
