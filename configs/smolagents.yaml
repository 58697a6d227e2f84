# Train smolagents' ToolCallingAgent as it is, through the OpenAI-compatible endpoint. Needs the `smolagents` extra.
output_dir: runs/smolagents
model:
  path: ibm-granite/granite-4.0-350m
data:
  train: generated:multiplication
  eval_split: 16
agent:
  function: megatron_grpo.examples.smolagents_agent:solve  # what it returns is the reward
  max_turns: 4  # its three steps, and the answer that it asks for after them
rollout:
  prompts_per_step: 2
  group_size: 8
  max_new_tokens: 48
train:
  steps: 4
  micro_batch_tokens: 2048
optimizer:
  lr: 2.0e-6
checkpoint:
  every: null
