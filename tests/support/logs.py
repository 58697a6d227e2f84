"""The files of a run, with made-up numbers."""

import json
import math

HOSTILE = '</pre><script>document.title="x"</script><img src=x onerror=alert(1)> {{ 7 * 7 }} \u2028 \ud83d'


def write_run(folder, steps=30, lr="1.0e-06", **metrics):
    """What a run writes, with made-up numbers."""
    (folder / "rollouts").mkdir(parents=True)
    (folder / "config.yaml").write_text(f"model: {{path: org/model}}\noptimizer: {{lr: {lr}}}\nseed: 0\n")

    def write(name, records):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))

    common = {"kl": None, "loss": math.nan, "updates": [{"loss": 1}], "time/step": 2.0, "own_metric": 3} | metrics
    write(
        "metrics.jsonl", ({"step": s, "reward": s / steps, "reward/right": 0.5} | common for s in range(1, steps + 1))
    )
    write("eval.jsonl", ({"step": s, "set": "held_out", "prompts": 9, "pass@1": 0.25 + s / 60} for s in (0, steps)))
    sample = {"step": 1, "group": 0, "prompt_ids": [1], "completion_ids": [5, 2], "prompt": "What?"}
    sample |= {"origin": "train.jsonl:7", "answer": "<b>42</b>"}
    scored = {"completion": HOSTILE, "reward": 1.0, "advantage": 0.707, "rewards": {"right": 1}, "failures": {}}
    failed = {"completion": None, "reward": None, "advantage": None, "failures": {"right": "KeyError: <b>"}}
    write("rollouts/step-000001.jsonl", [sample | scored, sample | failed])
    (folder / "evaluations" / "held_out").mkdir(parents=True)
    for step in (0, 1, steps):
        evaluated = {"step": step, "completion": f"said at {step}.", "origin": "test.jsonl:3", "answer": 0}
        write(f"evaluations/held_out/step-{step:06d}.jsonl", [sample | scored | evaluated | {"advantage": None}])
    return folder
