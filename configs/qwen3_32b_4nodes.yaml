# Qwen3-32B on four nodes of eight 80 GB GPUs: three train, and one runs vLLM. Not yet run on that hardware.
#   megatron-grpo submit qwen3_32b_4nodes slurm.partition=NAME
extends: gsm8k
output_dir: runs/qwen3_32b_4nodes
model:
  path: Qwen/Qwen3-32B
parallel:
  tensor: 4
  pipeline: 3  # one stage on each node, of 21, 22 and 21 layers
  sequence: true
  overlap_grad_reduce: true
rollout:
  engine: vllm
  lag: 1
  prompts_per_step: 64
  max_new_tokens: 4096
vllm:
  tensor: 2
train:
  micro_batch_tokens: 8192
slurm:
  nodes: 4
  vllm_nodes: 1
  time: 12:00:00
  warning: 1800
