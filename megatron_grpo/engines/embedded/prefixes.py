"""The prefix cache: a radix tree of token sequences, in which each distinct prefix has one set of slots."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from megatron_grpo.batching.tree import common_length
from megatron_grpo.engines.embedded.cache import DeltaStates, FreeList, Slots


@dataclass(eq=False)
class PrefixNode:
    """Consecutive tokens in the tree. It also stands for the whole sequence that ends with them."""

    parent: PrefixNode | None
    tokens: list[int]
    slots: Slots
    length: int  # of that sequence
    holders: int = 0  # how many held sequences include it
    children: dict[int, PrefixNode] = field(default_factory=dict)  # by first token
    states: DeltaStates = field(default_factory=dict)  # of recurrent layers, if a sequence has ended here

    def path_to_root(self) -> Iterator[PrefixNode]:
        """Yield this node and its ancestors, without the empty root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def all_slots(self) -> Slots:
        return np.concatenate([node.slots for node in self.path_to_root()][::-1]) if self.parent else self.slots


class PrefixTree:
    """Keeps each token for as long as a sequence that includes it is held."""

    def __init__(self, slots: FreeList) -> None:
        self._slots = slots
        self._root = PrefixNode(None, [], slots.take(0), 0)

    def hold(self, tokens: list[int], start: PrefixNode | None = None) -> PrefixNode:
        """Hold and return the longest cached prefix of `tokens`. The search may `start` at a known prefix."""
        node = start or self._root
        while node.length < len(tokens) and (child := node.children.get(tokens[node.length])):
            wanted = tokens[node.length : child.length]
            if wanted != child.tokens:
                child = _split(child, common_length(np.array(child.tokens), np.array(wanted)))
            node = child
        for held in node.path_to_root():
            held.holders += 1
        return node

    def extend(self, held: PrefixNode, tokens: list[int], slots: Slots) -> PrefixNode:
        """Append `tokens` to what `hold` returned, and hold the whole. The tree owns `slots` from here on."""
        if not tokens:
            return held
        held.children[tokens[0]] = leaf = PrefixNode(held, tokens, slots, held.length + len(tokens), holders=1)
        return leaf

    def release(self, last: PrefixNode) -> None:
        for node in last.path_to_root():
            node.holders -= 1
            if not node.holders:
                assert node.parent
                del node.parent.children[node.tokens[0]]
                self._slots.give_back(node.slots)

    def clear(self) -> None:
        """Cut the cycles between parents and children, which would keep tensors until a garbage collection."""
        nodes = [self._root]
        while nodes:
            children = nodes.pop().children
            nodes += children.values()
            children.clear()


def _split(node: PrefixNode, length: int) -> PrefixNode:
    """Move the first tokens into a new parent, so that `node` still stands for the same sequence."""
    assert node.parent
    head = PrefixNode(
        node.parent,
        node.tokens[:length],
        node.slots[:length],
        node.parent.length + length,
        node.holders,
        {node.tokens[length]: node},
    )
    node.parent.children[node.tokens[0]] = head
    node.parent, node.tokens, node.slots = head, node.tokens[length:], node.slots[length:]
    return head
