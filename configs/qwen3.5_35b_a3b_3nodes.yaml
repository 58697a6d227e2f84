# Qwen3.5-35B-A3B on three nodes of eight 80 GB GPUs: two train, and one runs vLLM. Not yet run on that hardware.
#   pip install 'megatron-grpo[fla]'
#   megatron-grpo submit qwen3.5_35b_a3b_3nodes slurm.partition=NAME
extends: qwen3_30b_a3b_3nodes
output_dir: runs/qwen3.5_35b_a3b_3nodes
model:
  path: Qwen/Qwen3.5-35B-A3B
algorithm:
  router_replay: sampler  # the sampler is a step behind, and rounds differently
train:
  recompute: selective
logging:
  rollout_groups: 4  # with their routing, all 64 would take hundreds of MB a step
