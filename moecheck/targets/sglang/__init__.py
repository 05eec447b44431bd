"""SGLang's experts, adapters and alignment as targets."""
