#!/usr/bin/env bash
# Train on several machines with torchrun. Run it once on each, with the same arguments:
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=10.0.0.1 launch/multi_node.sh CONFIG [KEY=VALUE ...]
#
#   NODES            how many machines
#   NODE_RANK        this one's number, from 0
#   MASTER_ADDR      an address of machine 0 that all can reach
#   MASTER_PORT      a free port there (29500)
#   RANKS_PER_NODE   ranks to start here (one for each GPU, or one on CPU)
#   PYTHON           the interpreter that has megatron_grpo (python)
set -euo pipefail

fail() {
  echo "error: $*" >&2
  exit 2
}

(($#)) || fail "usage: multi_node.sh CONFIG [KEY=VALUE ...]"
[[ ${NODES-} =~ ^[1-9][0-9]*$ ]] || fail "set NODES to the number of machines"
if [[ ! ${NODE_RANK-} =~ ^(0|[1-9][0-9]*)$ ]] || ((NODE_RANK >= NODES)); then
  fail "set NODE_RANK to this machine's number, from 0 to $((NODES - 1))"
fi
[[ ${MASTER_ADDR-} ]] || fail "set MASTER_ADDR to the address of the machine with NODE_RANK=0"
python=${PYTHON:-python}
ranks=${RANKS_PER_NODE:-$("$python" -c 'import torch; print(torch.cuda.device_count() or 1)')}
timeout=$("$python" -m megatron_grpo.cli.rendezvous_timeout "$@")

# After Ctrl-C or SIGTERM, torchrun would give the ranks only 30 s to end their step and save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-3600}

exec "$python" -m torch.distributed.run --nnodes="$NODES" --node-rank="$NODE_RANK" --nproc-per-node="$ranks" \
  --master-addr="$MASTER_ADDR" --master-port="${MASTER_PORT:-29500}" --rdzv-conf="timeout=$timeout" \
  -m megatron_grpo train "$@"
