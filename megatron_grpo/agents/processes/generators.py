"""Random generators that outlive an episode. Left alone, they would give every process the same draws."""

import gc
import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy.random


class Generators:
    """The global generators, and those that the imports have made."""

    def __init__(self) -> None:
        self._made: list[Any] = []

    @contextmanager
    def finding(self) -> Iterator[None]:
        """Add those that are made in the block, or at any time since the last `gc.freeze()`.

        Each is known by its place, so that a seed gives the same draws in all processes. A collection changes places.
        """
        gc.disable()
        try:
            yield
            objects = gc.get_objects()
        finally:
            gc.enable()
        if torch := sys.modules.get("torch"):
            objects += _untracked_in(objects)
        kinds = (random.Random, numpy.random.BitGenerator, *([torch.Generator] if torch else []))
        found = [each for each in objects if issubclass(type(each), kinds)]
        self._made = list({id(each): each for each in self._made + found}.values())

    def seed(self, seed: int) -> None:
        for place, generator in enumerate(self._made):
            _reseed(generator, int.from_bytes(hashlib.blake2b(f"{seed}/{place}".encode(), digest_size=7).digest()))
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


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, numpy.random.BitGenerator):
        type(generator).__init__(generator, seed)  # its state alone would not reach `spawn`
    else:
        generator.manual_seed(seed)
