"""Building SGLang's model and LoRA manager, and listening to its MoE layers."""
