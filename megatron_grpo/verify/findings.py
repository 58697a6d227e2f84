"""The results of `verify`, as a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

_WORST_SHOWN = 5


@dataclass(frozen=True)
class Finding:
    check: str
    error: float
    limit: float
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # NaN fails


def relative_error(actual: torch.Tensor, expected: torch.Tensor, least_norm: float = 0.0) -> float:
    return error_share((actual.to(expected) - expected).norm().item(), max(expected.norm().item(), least_norm))


def error_share(difference: float, size: float) -> float:
    """NaN counts as infinite, so that it sorts as the worst."""
    error = difference / size if size else math.inf if difference else 0.0
    return math.inf if math.isnan(error) else error


def worst_of(check: str, errors: Mapping[str, float], limit: float) -> Finding:
    name = max(errors, key=errors.__getitem__)
    over = sum(error > limit for error in errors.values())
    note = f"{over} of {len(errors)} over the limit" if over else f"{len(errors)} tensors"
    return Finding(check, errors[name], limit, f"{note}; worst {name}" if errors[name] else note)


def format_table(findings: Sequence[Finding], gradient_errors: Mapping[str, float]) -> str:
    lines = [f"{'check':<18}{'error':>9}{'limit':>9}  result"]
    for finding in findings:
        verdict = "ok" if finding.passed else "MISMATCH"
        lines.append(
            f"{finding.check:<18}{finding.error:>9.1e}{finding.limit:>9.1e}  {verdict:<10}{finding.note}".rstrip()
        )
    worst = sorted(gradient_errors, key=gradient_errors.__getitem__, reverse=True)[:_WORST_SHOWN]
    return "\n".join([*lines, "", "worst gradients:", *(f"  {gradient_errors[name]:.1e}  {name}" for name in worst)])
