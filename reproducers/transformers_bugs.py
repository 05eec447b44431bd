"""The transformers bug of docs/peers.md, on a CPU. Nothing here imports moecheck.

Under expert parallelism, transformers marks a pair of another rank with the id one past the local experts.
"""

import torch
from transformers import GptOssConfig, MixtralConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 2}

for kind, config in ((MixtralExperts, MixtralConfig(**SIZES)), (GptOssExperts, GptOssConfig(**SIZES))):
    for implementation in ("grouped_mm", "eager"):
        config._experts_implementation = implementation
        experts = kind(config).requires_grad_(False)
        experts._is_expert_parallel = True
        try:
            experts(torch.ones(1, 64), torch.tensor([[0, 2]]), torch.tensor([[1.0, 0.0]]))
            print(kind.__name__, implementation, "runs")
        except RuntimeError as error:
            print(kind.__name__, implementation, f"RuntimeError: {error}")
