"""Reward functions as users write them, for the workers to load."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np


def length(completions, **kwargs):
    return [float(len(text)) for text in completions]


def only_what_it_names(completions, Answer, bonus=0):
    return np.array([(text == gold) + bonus for text, gold in zip(completions, Answer, strict=True)])


def expects(expected, trainer_state, log_metric, log_extra, **given):
    assert given == expected, given
    return [1, 1]


LOOPS = set()


async def counts_loops(completions, **kwargs):
    await asyncio.sleep(0)
    LOOPS.add(asyncio.get_running_loop())
    return [len(LOOPS)] * len(completions)


CALLS = {"running": 0, "most": 0}


async def meets_others(prompts, company):
    """Returns once so many calls have run at the same time, with the most that ever did."""
    CALLS["running"] += 1
    CALLS["most"] = max(CALLS.values())
    while CALLS["most"] < company:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    CALLS["running"] -= 1
    return [CALLS["most"]] * len(prompts)


async def obeys_later(prompts):
    await asyncio.sleep(0.3)
    if prompts[0] == "hang":
        await asyncio.to_thread(threading.Event().wait)
    await asyncio.sleep(1.5 * (prompts[0] == "slow"))
    if prompts[0] == "die":
        os._exit(3)
    time.sleep({"block": 0.4, "block forever": 1000}.get(prompts[0], 0))
    return [os.getpid()] * len(prompts)


def runs_its_own_loop(prompts):
    return asyncio.run(asyncio.sleep(0, [1] * len(prompts)))


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if solution_str == "raise":
        raise ValueError("bad")
    return {"score": (solution_str == ground_truth) + extra_info["index"] + len(data_source), "acc": True}


def edits_its_input(completions, answer, **kwargs):
    completions[0], answer[0] = "", "edited"
    return [None] * len(completions)


def obeys(prompts, completions, **kwargs):
    match prompts[0]:
        case "raise":
            raise KeyError("oops")
        case "loop":
            while True:
                pass
        case "exit":
            sys.exit(0)
        case "die":
            os._exit(3)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    answers = {"nan": [float("nan"), 1], "short": [1], "scalar": 1.0, "text": ["1", 1], "none": [None, 1]}
    answers["huge"] = [-sys.float_info.max, 1]
    return answers.get(prompts[0], [1, 1])


def pid(completions, **kwargs):
    return [os.getpid()] * len(completions)


def pops(completions, stock):
    return [stock["items"].pop()] * len(completions)


def hangs_with_a_child(prompts, **kwargs):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True)
    with open(prompts[0], "w") as file:
        file.write(str(child.pid))
    time.sleep(120)


def forks(prompts, completions):
    """Its child leaves the function in the way that the prompt names. Scores 10 × the length + its exit code."""
    if not (child := os.fork()):
        return obeys(prompts, completions)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return [10 * len(text) + code for text in completions]


def spawns(completions):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(length, [completions])


LEAKED = []


def leaks(prompts, completions):
    if prompts[0] == "files":
        LEAKED.extend(os.dup(0) for _ in range(600))
    if prompts[0] == "memory":
        LEAKED.append(b"x" * (100 << 20))
    return pid(completions)


def counts_copies(completions, **kwargs):
    return [len(set(map(id, kwargs["tests"])))] * len(completions)


def uses_up_its_tests(tests):
    return [own.pop() for own in tests]
