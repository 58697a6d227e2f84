# Qwen3-32B in NF4 with LoRA on one 32 GB GPU, with completions of up to 8,000 tokens. Not yet run on that hardware.
#   megatron-grpo train qwen3_32b_nf4_1gpu
extends: gsm8k
output_dir: runs/qwen3_32b_nf4_1gpu
model:
  path: Qwen/Qwen3-32B
  quantize: nf4
lora:
  rank: 16
data:
  max_prompt_tokens: 1024
rollout:
  prompts_per_step: 8
  max_new_tokens: 8000
train:
  recompute: offload
optimizer:
  lr: 1.0e-5
  offload: true  # 1.5 GiB more for the sampler's cache
