# Distil SmolLM2-360M-Instruct into the 135M, on the 135M's own samples. It needs no rewards, and runs on a CPU.
output_dir: runs/distill
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: generated:addition
  eval_split: 128
  system_prompt: Be brief.
rollout:
  prompts_per_step: 32
  group_size: 1  # the teacher judges each token, so no completion needs others to be compared with
  max_new_tokens: 16
train:
  steps: 12
optimizer:
  lr: 2.0e-5
eval:
  temperature: 1.0  # at which teacher_kl is the reverse KL
