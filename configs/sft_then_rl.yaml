# GRPO from the model that `megatron-grpo train sft` wrote. The same rows are held out.
extends: sft
output_dir: runs/sft_then_rl
model:
  path: ./runs/sft/model
algorithm:
  objective: clip
rollout:
  prompts_per_step: 4
  group_size: 8
train:
  steps: 8
