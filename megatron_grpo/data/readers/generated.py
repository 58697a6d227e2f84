"""Tasks that need no file. Their rows are the same in every run."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

from megatron_grpo.data.readers.shapes import circles
from megatron_grpo.errors import InputError
from megatron_grpo.usercode.importing import load_function

_COUNTDOWN_ROWS = 20_000
_MAX_ROWS = 1_000_000
_COUNTDOWN_PROMPT = (
    "Combine the numbers {nums} into an expression that equals {target}. Use each number exactly once, with + - * / "
    "and parentheses. Reason inside <think> </think> tags, then give only the expression inside <answer> </answer> "
    "tags, such as <answer> (1 + 2) / 3 </answer>."
)


def generate(source: str) -> Iterator[dict[str, Any]]:
    name, _, size = source.removeprefix("generated:").partition(":")
    fixed = {"addition": addition, "multiplication": multiplication, "circles": circles}
    if name in fixed and not size:
        return fixed[name]()
    is_count = size.isdecimal() and 1 <= float(size) <= _MAX_ROWS
    if name == "countdown" and (not size or is_count):
        return islice(countdown(), int(size or _COUNTDOWN_ROWS))
    if name == "seeds" and is_count:
        return ({"prompt": f"Task {seed}", "task_seed": seed} for seed in range(int(size)))
    if name == "verifiers" and size:  # an optional package
        return iter(load_function("megatron_grpo.environments.verifiers:tasks")(size))
    raise InputError(
        f"{source}: the generated sources are {', '.join(f'generated:{each}' for each in (*fixed, 'countdown'))}, "
        f"generated:verifiers:TASKSET, generated:countdown:ROWS and generated:seeds:ROWS, with up to {_MAX_ROWS} ROWS"
    )


def addition() -> Iterator[dict[str, Any]]:
    for a in range(30):
        for b in range(10):
            yield {"prompt": f"What is {a} + {b}?", "answer": f"{a} + {b} = {a + b}"}


def multiplication() -> Iterator[dict[str, Any]]:
    """Distinct products of two three-digit numbers, which a small model gets right only with a tool."""
    for index in range(1000):
        a, b = (100 + part for part in divmod((index + 1) * 500_609 % 900**2, 900))
        yield {"prompt": f"What is {a} * {b}? Reply with the number only.", "answer": str(a * b)}


def countdown() -> Iterator[dict[str, Any]]:
    """Distinct puzzles of 3 or 4 numbers below 100. Each is built from a solution, so each has one."""
    rng = random.Random(0)

    def below(limit: int) -> int:
        return int(rng.random() * limit)  # the one method that Python promises never to change

    seen = set()
    while True:
        numbers = [1 + below(99) for _ in range(3 + below(2))]
        terms = [(number, str(number)) for number in numbers]
        while len(terms) > 1:
            (a, left), (b, right) = sorted((terms.pop(below(len(terms))) for _ in range(2)), reverse=True)
            results = [(a + b, "+"), (a - b, "-"), (a * b, "*")] + ([(a // b, "/")] if b and a % b == 0 else [])
            value, sign = results[below(len(results))]
            terms.append((value, f"({left} {sign} {right})"))
        target, solution = terms[0]
        puzzle = (target, *sorted(numbers))
        if 10 <= target <= 100 and puzzle not in seen:
            seen.add(puzzle)
            prompt = _COUNTDOWN_PROMPT.format(nums=numbers, target=target)
            yield {"prompt": prompt, "nums": numbers, "target": target, "solution": solution[1:-1]}
