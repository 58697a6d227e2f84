"""An episode's rows as a conversation: what the model sampled, and what it was told in between."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from megatron_grpo.outputs.logs import Record
from megatron_grpo.report.charts import show
from megatron_grpo.report.runs import Episode, number


class Passage(NamedTuple):
    label: str
    text: str | None
    ids: Any = None  # shown where a record has no text
    is_trained: bool = False


def passages(rows: Episode, prompt: Any) -> Iterator[Passage]:
    """`prompt` is shown above the group. Of a row's own prompt, only the lines that differ from earlier ones appear."""
    seen = [prompt] if isinstance(prompt, str) else []
    for index, row in enumerate(rows):
        if isinstance(row_prompt := row.get("prompt"), str):
            shared = max((os.path.commonprefix([text, row_prompt]) for text in seen), key=len, default="")  # noqa: RUF071
            start = len(shared) if shared in seen else shared.rfind("\n") + 1
            if row_prompt[start:]:
                yield Passage("context of a new row" if index else "context", row_prompt[start:])
            seen.append(f"{row_prompt}{row.get('completion')}")
        elif index:
            yield Passage("context", None, row.get("prompt_ids"))
        yield from _within(row)


def sampled_tokens(rows: Episode) -> int:
    """Count the tokens that the model sampled. In an agent's row, context between two calls has no log-prob."""

    def of_row(row: Record) -> int:
        if _spans(row) and not row.get("logprobs") and isinstance(mask := row.get("loss_mask"), list):  # SFT
            return sum(map(bool, mask))
        values = (_spans(row) and row.get("logprobs")) or row.get("completion_ids")
        return sum(value is not None for value in values) if isinstance(values, list) else 0

    return sum(map(of_row, rows))


def _within(row: Record) -> Iterator[Passage]:
    text, mask = row.get("completion"), row.get("loss_mask")
    is_trained = row.get("reward") is not None and (any(mask) if isinstance(mask, list) else True)
    label = "model, trained" if is_trained else "model, masked"
    if not isinstance(text, str):
        yield Passage(label, None, row.get("completion_ids"), is_trained)
        return
    done = 0
    for call, (start, end) in enumerate(_spans(row) or [[0, len(text)]]):
        if start > done:
            yield Passage("context", text[done:start])
        yield Passage(label + _credit(row, call), text[start:end], None, is_trained)
        done = end


def _credit(row: Record, call: int) -> str:
    """The end of a call's label: its own reward, and what its tokens gained by the rewards of single calls."""
    turn = _item(row.get("turns"), call)
    figures = {"reward": number(_item(turn, 2)), "turn advantage": number(_item(row.get("turn_advantages"), call))}
    return "".join(f", {name} {show(value)}" for name, value in figures.items() if value)


def _item(values: Any, index: int) -> Any:
    return values[index] if isinstance(values, list) and index < len(values) else None


def _spans(row: Record) -> list[list[int]]:
    spans = row.get("sampled_spans")
    return spans if isinstance(spans, list) and all(map(_is_span, spans)) else []


def _is_span(value: Any) -> bool:
    return isinstance(value, list) and [type(end) for end in value] == [int, int]
