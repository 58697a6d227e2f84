"""Start vLLM servers, watch them, and start lost ones again."""
