# Teach a small vision-language model to count circles. It takes a few minutes on two CPU cores.
output_dir: runs/images_quickstart
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: generated:circles  # a picture of 1 to 6, and "How many circles are there?"
  eval_split: 64
  processor_kwargs:
    do_image_splitting: false  # 64 placeholders for a picture, in place of 1,088
rewards:
  - function: exact_match  # 1 for "4" or "4."
rollout:
  prompts_per_step: 6
  group_size: 8
  max_new_tokens: 8
train:
  steps: 12
optimizer:
  lr: 1.0e-5
