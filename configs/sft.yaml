# A supervised warm start, which `sft_then_rl` goes on from. It takes about a minute on two CPU cores.
output_dir: runs/sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: generated:addition
  completion_key: answer  # "17 + 5 = 22"
  eval_split: 64
  chat_template: true
algorithm:
  objective: sft
rewards:  # optional: with them, an evaluation samples too
  - function: addition_sentence
rollout:
  prompts_per_step: 8
  max_new_tokens: 12
train:
  steps: 3
optimizer:
  lr: 1.0e-5
