# gpt-oss-120b with LoRA on one 80 GB GPU, with completions of up to 16,000 tokens. Not yet run on that hardware.
#   megatron-grpo train gpt_oss_120b_1gpu
# It ends with adapter/. `megatron-grpo export` merges that into the dequantized model, which takes 234 GB.
extends: gsm8k
output_dir: runs/gpt_oss_120b_1gpu
model:
  path: openai/gpt-oss-120b
  quantize: stored  # the experts stay in MXFP4
lora:
  rank: 16
  targets: [q_proj, k_proj, v_proj, o_proj]  # on 4,608 experts, an adapter of this rank would take 18 GiB
data:
  max_prompt_tokens: 1024
rollout:
  prompts_per_step: 8
  max_new_tokens: 16000
train:
  recompute: offload
optimizer:
  lr: 1.0e-5
