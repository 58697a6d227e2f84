"""The buffer's promises, whatever the order in which groups finish."""

import random

import pytest

from megatron_grpo.rollout.buffer import Buffer


@pytest.mark.parametrize("seed", range(200))
def test_each_draw_leaves_once_and_none_is_trained_too_old(seed):
    draw = random.Random(seed)
    size, lag, steps = draw.randint(1, 5), draw.randint(0, 4), draw.randint(1, 12)
    buffer, versions, running, finished, gone = Buffer(size, lag, 0), {}, [], set(), []
    for step in range(1, steps + 1):
        if draw.random() < 0.2:  # a stop and a resume, which keeps only the finished groups
            buffer, running = Buffer(size, lag, buffer.next_draw, buffer.untrained), []
            for number in finished:
                buffer.finish(number, versions[number])
        for refills_left in reversed(range(draw.randint(1, 3))):
            admitted = buffer.admit(1 + min(lag, steps - step), step - 1)
            versions |= dict.fromkeys(admitted, step - 1)
            running += admitted
            assert len(buffer.untrained) <= (lag + 1) * size
            while (chosen := buffer.choose(step)) is None or (running and draw.random() < 0.3):
                number = running.pop(draw.choice((-1, -1, draw.randrange(len(running)))))  # old ones mostly lag
                buffer.finish(number, versions[number])
                finished.add(number)
            assert len(chosen) == size
            assert all(step - 1 - versions[number] <= lag for number in chosen)
            leaving = draw.sample(chosen, draw.randint(1, size)) if refills_left else chosen
            buffer.remove(leaving)
            finished.difference_update(leaving)
            gone += leaving
    assert sorted(gone) == list(range(buffer.next_draw))


def test_a_step_waits_only_for_a_group_that_would_grow_too_old():
    buffer = Buffer(1, lag=1, next_draw=0)
    assert buffer.admit(2, version=0) == [0, 1]
    buffer.finish(1, 0)
    assert buffer.choose(1) == [1]
    buffer.remove([1])
    assert buffer.admit(2, version=1) == [2]
    buffer.finish(2, 1)
    assert buffer.choose(2) is None
    buffer.finish(0, 0)
    assert buffer.choose(2) == [0]
