# A supervised warm start, which `sft_then_rl` goes on from.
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
  steps: 1  # more would leave RL nothing to learn
optimizer:
  lr: 1.0e-5
