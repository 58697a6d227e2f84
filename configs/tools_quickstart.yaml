# Teach a small model to call a tool, and then to answer with its result alone. docs/agents.md has the results.
output_dir: runs/tools_quickstart
model:
  path: ibm-granite/granite-4.0-350m
data:
  train: generated:multiplication  # "What is 964 * 494? Reply with the number only."
  eval_split: 32
agent:
  tools: [megatron_grpo.examples.multiply:multiply]
  max_turns: 2
rewards:
  - function: megatron_grpo.examples.multiply:number_only
  - function: exact_match
    weight: 0
eval:
  pass_on: exact_match
rollout:
  prompts_per_step: 2
  group_size: 8
  max_new_tokens: 40
train:
  steps: 6
optimizer:
  lr: 2.0e-6  # at 1.0e-5 it stops calling the tool, and guesses
checkpoint:
  every: null
