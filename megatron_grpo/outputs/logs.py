"""Write and read `metrics.jsonl` and `eval.jsonl`, whose lines each have a step, as those of rollouts files do."""

import io
import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from megatron_grpo.checkpoint import durable
from megatron_grpo.errors import InputError, writing
from megatron_grpo.json_values import to_json_value

Record = dict[str, Any]

METRICS, EVALUATIONS = "metrics.jsonl", "eval.jsonl"
MAX_LINE = 64 << 20  # characters


def append_record(log: Path, record: Mapping[str, Any]) -> None:
    with writing(log):
        with log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(to_json_value(record)) + "\n")
        durable.sync(log)


def read_records(log: Path, strict: bool = False) -> Iterator[Record]:
    """A run may be writing the file meanwhile. Any line but a record is someone's note, or with `strict` an error."""
    if not log.is_file():
        return
    with log.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace")
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise InputError(f"{log}:{number}: a line may hold {MAX_LINE:,} characters at most")
            try:
                record = _parse(line)
            except (TypeError, ValueError) as error:
                is_cut_short = isinstance(error, TypeError) and line.startswith("{") and not line.endswith("\n")
                if strict and line.strip() and not is_cut_short:
                    raise InputError(f"{log}:{number}: {error}") from None
            else:
                yield record


def split_after(log: Path, step: int) -> tuple[list[bytes], list[bytes]]:
    """The lines that a run keeps when it goes on from `step`, and the rest. Notes stay with the lines around them."""
    lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
    kept = next((index for index, line in enumerate(lines) if not step or _is_after(line, step)), len(lines))
    return lines[:kept], lines[kept:]


def _is_after(line: bytes, step: int) -> bool:
    if not line.endswith((b"\n", b"\r")):  # a kill cut it short
        return True
    try:
        return bool(_parse(line)["step"] > step)
    except (TypeError, ValueError):
        return False


def _parse(line: str | bytes) -> Record:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise TypeError("not a JSON object; each line must be one")
    if not isinstance(step := record.get("step"), int | float) or step % 1 != 0:  # pandas may write 3.0
        raise ValueError(f"step must be a whole number, not {step!r:.40}")
    return record | {"step": int(step)}
