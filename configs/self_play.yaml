# A small model learns a tiny game of Nim by playing both sides. An evaluation plays it against a perfect opponent.
output_dir: runs/self_play
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: generated:seeds:200  # every game starts alike
  eval_split: 64
agent:
  function: megatron_grpo.examples.nim:play
  function_kwargs: {stones: 4}  # the first player wins only by taking 1, and then all that is left
  max_turns: 4
  concurrency: 32
rollout:
  prompts_per_step: 2
  group_size: 32
  max_new_tokens: 2
train:
  steps: 20
optimizer:
  lr: 5.0e-6
eval:
  every: 10
  temperature: 1.0
checkpoint:
  every: null
