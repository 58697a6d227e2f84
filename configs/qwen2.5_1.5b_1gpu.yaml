# Qwen2.5-1.5B on one 80 GB GPU, which the trainer and vLLM take in turns. Not yet run on that hardware.
#   megatron-grpo train qwen2.5_1.5b_1gpu
extends: gsm8k
output_dir: runs/qwen2.5_1.5b_1gpu
rollout:
  engine: vllm
vllm:
  colocate: true
train:
  micro_batch_tokens: 16384
