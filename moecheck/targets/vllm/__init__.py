"""vLLM's MoE and LoRA kernels, called with no engine and no model."""
