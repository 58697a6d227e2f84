"""Stops, failures and hangs, across ranks."""

import os
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import megatron_grpo
from megatron_grpo.backend.network import Network
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.errors import InputError
from megatron_grpo.learner.learner import Learner
from megatron_grpo.models import ModelSource
from megatron_grpo.parallel.monitor import Whereabouts, find_stuck_rank
from tests.support.runs import Run, start, train, wait_for
from tests.support.sweep import swept_after

ENDLESS = {"steps": 100_000}


@pytest.mark.parametrize("reason", swept_after(1, ["SIGTERM", "SIGINT", "stop file"]))
def test_one_request_stops_all_ranks_with_a_checkpoint(live, reason):
    config = live(train=ENDLESS, parallel={"pipeline": 2})
    run, job = Run(config), start(config)
    wait_for(lambda: run.steps_logged)
    with pytest.raises(InputError, match=f"in use by another job .process {job.processes[0].pid} on"):
        megatron_grpo.train(live())
    if reason == "stop file":
        (run.folder / "STOP").touch()
    else:
        os.kill(job.processes[1].pid, getattr(signal, reason))
    assert job.wait().codes == [0, 0]
    step = run.steps_logged
    assert run.status == {"state": "stopped", "step": step, "reason": reason}
    assert run.checkpoints[-1] == f"step-{step:06d}"
    assert train(live(train={"steps": step + 1})).column("step") == list(range(1, step + 2))


def _on_last_rank_in_step_2(action):
    learn = Learner.learn

    def learn_or_fail(learner, step, groups):
        if step == 2 and os.environ["RANK"] == "2":
            action()
        return learn(learner, step, groups)

    Learner.learn = learn_or_fail


def _divide_by_zero():
    return 1 / 0


def _send_self(number):
    os.kill(os.getpid(), number)


def _sleep():
    time.sleep(1000)


def test_an_exception_on_one_rank_ends_all_with_one_traceback(live):
    outcome = start(live(parallel={"data": 3}), partial(_on_last_rank_in_step_2, _divide_by_zero)).wait()
    assert outcome.codes == [1, 1, 1]
    assert outcome.output.count("Traceback") == outcome.output.count("error:") == 1
    assert "error: rank 2 failed in train: ZeroDivisionError" in outcome.output


def test_a_killed_rank_is_named_with_its_phase(live):
    outcome = start(
        live(parallel={"data": 3}), partial(_on_last_rank_in_step_2, partial(_send_self, signal.SIGKILL))
    ).wait()
    assert outcome.codes == [1, 1, -signal.SIGKILL]
    assert outcome.output.count("error:") == 1
    assert "error: rank 2 died or froze in train" in outcome.output


def _hang_as_on_cuda():
    """There a collective returns at once, and its rank waits in our own code, at the next `.item()`."""

    def learn(learner, step, groups):
        if os.environ["RANK"] == "2":
            _sleep()
        dist.all_reduce(torch.ones(1), async_op=True).wait()

    Learner.learn = learn


@pytest.mark.parametrize(
    ("fault", "message"),
    swept_after(
        1,
        [
            (partial(_on_last_rank_in_step_2, _sleep), f"rank 2 is stuck in train, at {__file__}"),
            (_hang_as_on_cuda, f"rank 2 is stuck in train, at {__file__}:{_sleep.__code__.co_firstlineno + 1}\n"),
            (partial(_on_last_rank_in_step_2, partial(_send_self, signal.SIGSTOP)), "rank 2 died or froze in train"),
        ],
    ),
    ids=["stuck", "stuck-as-on-cuda", "frozen"],
)
def test_a_hung_rank_is_named_with_its_phase(live, fault, message):
    job = start(live(parallel={"data": 3}, train={"timeout": 6}), fault)
    wait_for(lambda: not any(process.is_alive() for process in job.processes[:2]))
    job.kill()
    outcome = job.wait()
    assert outcome.codes[:2] == [1, 1]
    assert f"no progress for 6 s (train.timeout): {message}" in outcome.output


def test_no_rank_is_blamed_when_all_wait():
    report = find_stuck_rank({rank: Whereabouts("train", "optimizer.py", 7, awaits_peers=True) for rank in range(2)})
    assert report == "every rank waits for another or for its device; rank 0 is in train, at optimizer.py:7"


def _dawdle_on_first_rank():
    """Loading, generating and training each take over six seconds there, in small pieces. The other rank waits."""

    def slow_down(owner, name, calls):
        real, delays = getattr(owner, name), iter([6.4 / calls] * calls)

        def slowly(*args):
            time.sleep(next(delays, 0))
            return real(*args)

        setattr(owner, name, slowly)

    if os.environ["RANK"] == "0":
        slow_down(ModelSource, "read", calls=16)
        slow_down(Decoder, "logits", calls=8)
        slow_down(Network, "_head_input", calls=6)


def test_a_phase_may_outlast_the_timeout_while_any_rank_makes_progress(live):
    config = live(parallel={"data": 2}, train={"timeout": 5, "steps": 1, "micro_batch_tokens": 1})
    (metrics,) = train(config, _dawdle_on_first_rank).metrics
    assert min(metrics["time/generate"], metrics["time/train"]) > 6


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"parallel": {"tensor": 3}}, "sizes that work: 1, 2, 4"),
        ({"data": {"prompt_key": "question"}}, "question"),
        ({"rewards": [{"function": "tests.support.custom:absent"}]}, "no function 'absent'"),
        ({"rollout": {"max_new_tokens": 2040}}, "prompts.jsonl:"),
        ({"algorithm": {"objective": "tests.support.custom:wrong_shape"}}, "one loss for each token"),
    ],
)
def test_a_mistake_gets_one_message(live, sections, message):
    outcome = start(live(**{"parallel": {"tensor": 2, "data": 2}} | sections)).wait()
    assert set(outcome.codes) == {2}
    assert outcome.output.count("error:") == 1
    assert message in outcome.output
    assert "Traceback" not in outcome.output
