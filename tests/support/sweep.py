"""`make test` runs a check on its first cases, and `make test-sweep` repeats it at more layouts, families and seeds."""

import pytest


def swept_after(count, cases):
    """For `parametrize`. A tuple is a case of several arguments."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if index < count else pytest.mark.sweep)
        for index, case in enumerate(cases)
    ]
