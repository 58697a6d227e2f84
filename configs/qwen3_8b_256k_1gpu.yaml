# Qwen3-8B with LoRA on one 80 GB GPU, with completions of up to 256,000 tokens. Not yet run on that hardware.
# At that length it pins 71 GiB of the host's memory, and with long prompts or an agent up to three times that.
# Put your own long task in place of gsm8k's.
#   megatron-grpo train qwen3_8b_256k_1gpu
extends: gsm8k
output_dir: runs/qwen3_8b_256k_1gpu
model:
  path: Qwen/Qwen3-8B
  # For a context of 262,144. Qwen states a factor of 4, so use less where your episodes allow.
  rope_scaling: {rope_type: yarn, factor: 8.0, original_max_position_embeddings: 32768}
lora:
  rank: 16
data:
  max_prompt_tokens: 1024
rollout:
  prompts_per_step: 4
  max_new_tokens: 256000
  max_sequences: 32  # each would take 9 MB from the cache
train:
  recompute: offload
optimizer:
  lr: 1.0e-5
