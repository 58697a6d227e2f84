"""Random generators that outlive an episode. Left alone, they would give every process the same draws."""

import gc
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy.random


class Generators:
    """The global generators, and those that the imports have made since the last `gc.freeze()`."""

    def __init__(self) -> None:
        objects = gc.get_objects()
        if torch := sys.modules.get("torch"):
            objects += _untracked_in(objects)
        kinds = (random.Random, numpy.random.BitGenerator, *([torch.Generator] if torch else []))
        found = {id(each): each for each in objects if issubclass(type(each), kinds)}
        self._reseeders = [_reseeder(each) for each in found.values()]

    def seed(self, seed: int) -> None:
        for reseed in self._reseeders:
            reseed(seed)
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)


def _untracked_in(objects: list[Any]) -> list[Any]:
    """The collector omits torch's generators, and a tuple or dict that holds nothing that it tracks."""
    found: list[Any] = []
    while objects := [each for each in gc.get_referents(*objects) if not gc.is_tracked(each)]:
        found += objects
    return found


def _reseeder(generator: Any) -> Callable[[int], object]:
    """The generator's own state is mixed in, so that two of them differ, and a seed in the user's code still counts."""
    if isinstance(generator, random.Random):
        own = generator.getrandbits(63)
        return lambda seed: generator.seed(seed ^ own)
    if isinstance(generator, numpy.random.BitGenerator):
        own = int(numpy.random.Generator(generator).integers(2**63))
        return lambda seed: type(generator).__init__(generator, seed ^ own)  # its state alone would not reach `spawn`
    own = generator.initial_seed()
    return lambda seed: generator.manual_seed(seed ^ own)
