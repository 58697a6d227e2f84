# The quick start with LoRA. An adapter wants a far higher learning rate than the weights do.
extends: quickstart.yaml
output_dir: runs/lora_quickstart
lora:
  rank: 8
optimizer:
  lr: 5.0e-4
