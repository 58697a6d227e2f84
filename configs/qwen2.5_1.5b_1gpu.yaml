# Qwen2.5-1.5B on one 80 GB GPU. The embedded engine samples from the trainer's own weights.
# It has not run on that hardware with this engine.
#   megatron-grpo train qwen2.5_1.5b_1gpu
extends: gsm8k
output_dir: runs/qwen2.5_1.5b_1gpu
