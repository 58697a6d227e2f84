"""Configs and records whose updates move the weights away from the sampler's."""

from tests.support import oracle
from tests.support.recorded import replay_config

LR, TEMPERATURE = 0.05, 0.8
OFF_POLICY = {"updates_per_step": 2, "epochs": 2}


def with_sampler_logprobs(folder, records, offset):
    model = oracle.load(folder)

    def logprobs(record):
        whole = record | {"loss_mask": None, "reward": 0}
        return [value + offset() for value in oracle.forward(model, whole, TEMPERATURE)[0].tolist()]

    return [record | {"logprobs": logprobs(record)} for record in records]


def config_for(folder, algorithm, parallel):
    return replay_config(
        folder,
        parallel=parallel,
        algorithm=algorithm,
        rollout={"temperature": TEMPERATURE},
        train={"micro_batch_tokens": 45},
        optimizer={"name": "sgd", "lr": LR, "max_grad_norm": None},
    )
