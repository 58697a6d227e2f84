"""Recorded rollouts with skewed lengths, and configs that replay them."""

import json
import random
from pathlib import Path

MAX_NEW_TOKENS = 40


def skewed_records(step=1, groups=4, seed=0, vocab=261):
    """Long completions lose, so any reduction but the right one gives another gradient."""
    draw = random.Random(seed * 1000 + step)
    records = []
    for group in range(groups):
        prompt = [draw.randrange(vocab) for _ in range((1, 19, 6, 11)[group % 4])]
        for length in ((1, 40, 3), (2, 17, 5, 9), (23, 1, 4), (2, 3, 8))[group % 4]:
            ids = [draw.randrange(vocab) for _ in range(length - 1)] + [vocab - 1]
            reward = draw.random() + (length < 4)
            records.append(
                {"step": step, "group": group, "prompt_ids": prompt, "completion_ids": ids, "reward": reward}
            )
    if groups > 2:
        records[4]["loss_mask"] = [index % 3 != 1 for index in range(17)]  # holes, and a masked end
        records[5]["loss_mask"] = [0] * 5
        records[9]["reward"] = None
    return records


def dialogues(seed=0, groups=3, vocab=261):
    """Episodes of 1 to 4 turns under one system prompt, each as one row with a mask. Some open with the same reply."""
    draw = random.Random(seed)

    def ids(least, most):
        return [draw.randrange(vocab) for _ in range(draw.randint(least, most))]

    system, records = ids(8, 8), []
    for group in range(groups):
        prompt, opening = system + ids(1, 5), ids(3, 3)
        for episode in range(3):
            completion = opening * (episode != 1) + ids(episode != 2, 4)
            mask = [1] * len(completion)
            for _ in range((group + episode) % 4):
                answer, reply = ids(1, 4), ids(1, 6)
                completion, mask = completion + answer + reply, mask + [0] * len(answer) + [1] * len(reply)
            record = {"step": 1, "group": group, "episode": episode, "reward": draw.random(), "prompt_ids": prompt}
            logprobs = [draw.gauss(-5.6, 0.2) for _ in completion]
            records.append(record | {"completion_ids": completion, "loss_mask": mask, "logprobs": logprobs})
    return records


def cut(records, seed=None):
    """The same episodes in more rows: one for each turn, or with a seed, cut anywhere and in any order."""
    draw, rows = random.Random(seed), []
    for record in records:
        ids, mask = record["completion_ids"], record["loss_mask"]
        if seed is None:
            places = [place for place in range(1, len(ids)) if mask[place] != mask[place - 1]]
        else:
            places = sorted(draw.sample(range(1, len(ids)), draw.randint(0, min(4, len(ids) - 1))))
        pieces = [
            record
            | {key: record[key][start:stop] for key in ("completion_ids", "loss_mask", "logprobs")}
            | {"prompt_ids": record["prompt_ids"] + ids[:start]}
            for start, stop in zip([0, *places], [*places, len(ids)], strict=True)
            if seed is not None or mask[start]
        ]
        rows += pieces if seed is None else draw.sample(pieces, len(pieces))
    return rows


def forgetful(rows):
    """Every other episode's later rows lose a token of their history, as when a template drops the thinking."""
    return [
        row | {"prompt_ids": row["prompt_ids"][:13] + row["prompt_ids"][14:]} if row["episode"] % 2 else row
        for row in rows
    ]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def merged(*configs):
    result = {}
    for config in configs:
        for key, value in config.items():
            result[key] = result.get(key, {}) | value if isinstance(value, dict) else value
    return result


def replay_config(model, replay_path="unused.jsonl", output_dir="unused", **sections):
    base = {
        "output_dir": str(output_dir),
        "model": {"path": model},
        "rollout": {"engine": "replay", "replay_path": str(replay_path), "max_new_tokens": MAX_NEW_TOKENS},
        "train": {"steps": 1},
        "checkpoint": {"every": None},
    }
    return merged(base, sections)
