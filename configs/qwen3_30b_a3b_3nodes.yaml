# Qwen3-30B-A3B on three nodes of eight 80 GB GPUs: two train, and one runs vLLM. Not yet run on that hardware.
#   megatron-grpo submit qwen3_30b_a3b_3nodes slurm.partition=NAME
extends: gsm8k
output_dir: runs/qwen3_30b_a3b_3nodes
model:
  path: Qwen/Qwen3-30B-A3B
parallel:
  pipeline: 2
  expert: 8  # 16 experts on each GPU, and their exchange stays inside a node
rollout:
  engine: vllm
  lag: 1
  prompts_per_step: 64
  max_new_tokens: 4096
vllm:
  tensor: 2
train:
  micro_batch_tokens: 4608  # with no recomputation, and room for a rank whose experts are popular
slurm:
  nodes: 3
  vllm_nodes: 1
  time: 12:00:00
  warning: 1800
