"""Prints how long torchrun should wait for the other nodes, as `train.timeout` has it. Only launch/ calls this.

python -m megatron_grpo.cli.rendezvous_timeout CONFIG [KEY=VALUE ...]
"""

import math
import sys

from megatron_grpo.config import load_config
from megatron_grpo.config.sections.training import TrainConfig
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.environment import startup_timeout


def rendezvous_seconds(train: TrainConfig) -> int:
    return math.ceil(startup_timeout(train.timeout).total_seconds())


if __name__ == "__main__":
    try:
        print(rendezvous_seconds(load_config(sys.argv[1], sys.argv[2:]).train))
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
