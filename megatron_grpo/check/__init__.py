"""The parts of `megatron-grpo check`, which finds what would go wrong before step 1."""
