# A small model learns a game of Nim by playing both sides. docs/agents.md has the results.
output_dir: runs/self_play
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: generated:nim
  eval_split: 16
agent:
  function: megatron_grpo.examples.nim:play
  max_turns: 8
rollout:
  prompts_per_step: 8
  group_size: 16
  max_new_tokens: 2
train:
  steps: 40
optimizer:
  lr: 1.0e-5
eval:
  every: 10
checkpoint:
  every: null
