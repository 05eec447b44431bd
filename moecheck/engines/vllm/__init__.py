"""Starting vLLM's engine, and listening to its MoE layers."""
