"""Agents and environments that reward roles and single calls."""

import random

import numpy as np
import openai

from tests.support.agents.clients import user

UNSEEDED = np.random.default_rng()


def asking(base_url, api_key, model):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    return lambda role, *messages: client.chat.completions.create(model=model + role, messages=list(messages))


def duel(base_url, api_key, model, step, group, episode, seed, is_evaluation, rounds):
    """Each side keeps its own history, and a judge speaks in between. Longer replies earn more."""
    ask, histories, turns = asking(base_url, api_key, model), {"x": [], "o": []}, {}
    for side in "xo" * rounds:
        reply = ask(f":{side}", *histories[side], user(side))
        histories[side] += [user(side), reply.choices[0].message]
        turns[reply.id] = reply.usage.completion_tokens / 10
        if len(turns) == 1:
            ask(":judge", user("Who leads?"))
    winner = (episode + group) % 2
    facts = {"step": step, "group": group, "episode": episode, "seed": seed, "is_evaluation": is_evaluation}
    return {"roles": {"x": winner, "o": 5 - winner}, "turns": turns, "note": "no number", **facts}


def returning(base_url, api_key, model, roles, result, episode):
    """Makes a call in each of `roles`. `result` is an expression, which may use the replies' `ids`."""
    ask = asking(base_url, api_key, model)
    return eval(result, {"ids": [ask(role, user(f"Be {role}.")).id for role in roles], "episode": episode})


def delegates(base_url, api_key, model):
    ask = asking(base_url, api_key, model)
    first = ask("", user("Plan."))
    helper = ask("", user("Help."))
    last = ask("", user("Plan."), first.choices[0].message, user("Go on."))
    return {"score": 1, "turns": {first.id: 1, helper.id: 2, last.id: 3}}


class Steps:
    """In SkyRL-gym's form."""

    def __init__(self, env_config, extras):
        self.left, self.seed = env_config.steps, extras["seed"]

    def init(self, messages):
        return messages, {}

    def step(self, text):
        self.left -= 1
        return {"observations": [user("More.")], "reward": len(text) / 10, "done": not self.left}

    def get_metrics(self):
        return {"seed": self.seed}


class Dice:
    def reset(self, seed, **row):
        return f" {seed} {random.random()} {np.random.rand()} {UNSEEDED.random()}"

    def get_reward(self):
        return {"score": 0.5, "sides": 6}


def last_reply_length(completions):
    return [len(messages[-1]["content"]) for messages in completions]
