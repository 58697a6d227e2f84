"""Which row each draw takes, and each sample's seed. Both depend on the run's seed alone, never on a rank."""

import functools
import hashlib
import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

TRAINING = "train"  # the stream of seeds for training
_BLOCK = 1024  # draws of a mixture that are worked out together


def sample_seed(run_seed: int, draw: int, sample: int, stream: str = TRAINING) -> int:
    """A seed below 2**63. Streams, such as training and an evaluation set, are independent."""
    return _hash(f"{run_seed}/{draw}/{sample}/{stream}") >> 1


def group_seed(run_seed: int, draw: int, stream: str) -> int:
    """A seed below 2**31, which any library takes."""
    return _hash(f"{run_seed}/{draw}/group/{stream}") >> 33


@functools.lru_cache(maxsize=4096)  # each source of a mixture is in an epoch of its own
def permutation(size: int, key: str) -> NDArray[np.intp]:
    """Rows sorted by their SplitMix64 hash. numpy's own shuffle may change between versions, and break a resume."""
    state = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(_hash(key))
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    order = np.argsort(state ^ (state >> np.uint64(31)))  # the hash is one-to-one, so there are no ties
    order.flags.writeable = False
    return order


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class PromptSampler:
    """An endless sequence of epochs, each holding every row once. A step may span two of them."""

    size: int
    seed: int
    shuffle: bool
    stream: str = ""  # gives a source or a stage an order of its own

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError("a sampler needs at least one prompt")

    def row(self, draw: int) -> int:
        epoch, position = divmod(draw, self.size)
        return (
            int(permutation(self.size, f"{self.seed}{self.stream}/epoch/{epoch}")[position])
            if self.shuffle
            else position
        )


@dataclass(frozen=True)
class Mixture:
    """Sources take turns in proportion to their weights, evenly spread and with no chance in it.

    A source's k-th turn comes at the time (k + ½) / weight, and draws are all the turns in the order of time.
    """

    weights: Mapping[str, float]

    def turn(self, draw: int) -> tuple[str, int]:
        """The draw's source, and how many earlier draws went to it."""
        block, offset = divmod(draw, _BLOCK)
        return _turns(tuple(self.weights.items()), block * _BLOCK)[offset]


@functools.lru_cache(maxsize=8)
def _turns(given: tuple[tuple[str, float], ...], first: int) -> list[tuple[str, int]]:
    weights = {name: Fraction(str(weight)) for name, weight in given}
    # Rounding adds at most half a turn for each source, so this time lies before the first draw's.
    time = max(0, first - len(weights)) / sum(weights.values(), Fraction())
    taken = {name: math.floor(time * weight + Fraction(1, 2)) for name, weight in weights.items()}
    unit = math.lcm(*(weight.numerator for weight in weights.values()))  # which makes every time a whole number
    half_periods = {name: int(unit / weight) for name, weight in weights.items()}
    queue = sorted(((2 * count + 1) * half_periods[name], name, count) for name, count in taken.items())
    turns = []
    for _ in range(first - sum(taken.values()) + _BLOCK):
        due, name, count = queue[0]
        turns.append((name, count))
        heapq.heapreplace(queue, (due + 2 * half_periods[name], name, count + 1))
    return turns[-_BLOCK:]
