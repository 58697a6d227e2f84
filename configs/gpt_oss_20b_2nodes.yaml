# gpt-oss-20b on two nodes of eight 80 GB GPUs: one trains, and one runs vLLM. Not yet run on that hardware.
# Its MXFP4 experts are trained, served and exported in bfloat16.
#   megatron-grpo submit gpt_oss_20b_2nodes slurm.partition=NAME
extends: qwen3_30b_a3b_3nodes
output_dir: runs/gpt_oss_20b_2nodes
model:
  path: openai/gpt-oss-20b
parallel:
  pipeline: 1
  expert: 8  # 4 experts on each GPU
algorithm:
  router_replay: sampler  # the sampler is a step behind, and rounds differently
vllm:
  tensor: 1
train:
  recompute: selective
logging:
  rollout_groups: 4  # with their routing, all 64 would take hundreds of MB a step
slurm:
  nodes: 2
