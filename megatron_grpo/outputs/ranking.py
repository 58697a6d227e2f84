"""Order evaluations by one metric, so that none gains by the episodes that it lost."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_grpo.checkpoint.best import Mode
from megatron_grpo.rollout.means import Tally

_COUNT = re.compile(r"unscored|(reward|engine|agent)_failures")


def natural_mode(key: str, weights: Mapping[str, float]) -> Mode | None:
    """Which way a key of an evaluation is better. None for one that may be wanted either way, such as a length."""
    key = re.sub(r"^source/[^/]+/", "", key)
    if key.startswith("reward/"):
        return "min" if weights.get(key.removeprefix("reward/"), 0) < 0 else "max"
    if key == "reward" or key.startswith(("pass@", "logged/")):
        return "max"
    return "min" if key in ("teacher_kl", "truncated", "tool_failures") or _COUNT.fullmatch(key) else None


def choose_step(results: Sequence[Mapping[str, Any]], steps: set[int], key: str, mode: Mode) -> int | None:
    """The best of `steps`. All of the `results` tell how bad a missing episode may have been."""
    tallies = {result["step"]: tally for result in results if (tally := _tally(result, key))}
    if not (candidates := steps & tallies.keys()):
        return None
    lowest, highest = min(each.lowest for each in tallies.values()), max(each.highest for each in tallies.values())
    # Where 0 is no floor, nothing bounds the missing values. Placed beyond the worst by the whole range, they keep
    # an evaluation that lost half of its episodes behind any that lost none.
    if mode == "min":
        sign, worst = -1, highest + (highest - lowest)
    else:
        sign, worst = 1, 0.0 if lowest >= 0 else lowest - (highest - lowest)

    def merit(step: int) -> tuple[float, int, int]:
        value = float(f"{tallies[step].with_missing_at(worst):.12g}")  # so that rounding decides no tie
        return sign * value, -tallies[step].missing, -step

    return max(candidates, key=merit)


def _tally(result: Mapping[str, Any], key: str) -> Tally | None:
    if not isinstance(value := result.get(key), int | float) or not math.isfinite(value):
        return None
    if key in result.get("tallies", {}):
        return Tally(**result["tallies"][key])
    # A pass rate and a count of failures have the lost episodes in them. Any other figure left them out.
    is_whole = key.startswith("pass@") or _COUNT.fullmatch(key)
    missing = 0 if is_whole else result["unscored"]
    return Tally(value, value, value, result["prompts"] * result["samples"] - missing, missing)
