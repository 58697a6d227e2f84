"""`unit_tests` on 1,000 small programs, beside starting a bare interpreter for each."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.rewards import unit_tests
from megatron_grpo.rewards.code.sandbox import close_idle_sandboxes
from tests.support.rewards.scoring import group, start, totals

_PROGRAMS, _GROUP_SIZE = 1000, 8


def beside_bare_interpreters(rounds: int) -> Iterator[dict[str, Any]]:
    """Every second program is wrong. Each time includes starting the sandboxes, and a run's worker."""
    functions = [f"def add(a, b):\n    return a + b + {n % 2}  # {n}" for n in range(_PROGRAMS)]
    scripts = [f"print(sum(map(int, input().split())) + {n % 2})  # {n}" for n in range(_PROGRAMS)]
    asserts = {"tests": [f"assert add({a}, 2) == {a + 2}" for a in range(3)]}
    streams = {"inputs": ["1 2\n"], "outputs": ["3\n"]}
    contenders: dict[str, Callable[[], None]] = {
        "python -I -S -c, one at a time": lambda: _start_each(functions, "-I", "-S"),
        "python -c, one at a time": lambda: _start_each(functions),
        "the function, 3 asserts, one at a time": lambda: _call(functions, asserts, concurrency=1),
        "the function, 3 asserts": lambda: _call(functions, asserts),
        "the function, standard input": lambda: _call(scripts, streams),
        "a run's reward, 3 asserts": lambda: _score_as_a_run(functions, asserts),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    bare = min(next(iter(seconds.values())))
    for name, times in seconds.items():
        yield {"work": name, "seconds": min(times), "× the first": min(times) / bare}


def _start_each(programs: list[str], *flags: str) -> None:
    for program in programs:
        subprocess.run([sys.executable, *flags, "-c", program], check=True)


def _groups(programs: list[str]) -> list[list[str]]:
    blocks = [f"```python\n{program}\n```" for program in programs]
    return [blocks[first : first + _GROUP_SIZE] for first in range(0, len(blocks), _GROUP_SIZE)]


def _call(programs: list[str], row: dict[str, Any], **settings: Any) -> None:
    columns = {name: [value] * _GROUP_SIZE for name, value in row.items()}
    _check([unit_tests(texts, **columns, **settings) for texts in _groups(programs)])
    close_idle_sandboxes()


def _score_as_a_run(programs: list[str], row: dict[str, Any]) -> None:
    with start(RewardConfig(function="unit_tests")) as scorer:
        _check(totals(scorer, *(group(texts=texts, **row) for texts in _groups(programs))))


def _check(scores: list[list[float]]) -> None:
    assert [score for each in scores for score in each] == [1, 0] * (_PROGRAMS // 2)
