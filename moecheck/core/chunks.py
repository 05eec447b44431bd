"""The sizes of the pieces in which large work is done. They set the memory estimate, which needs no torch."""

# Engines cut a batch into chunks of these many tokens, to bound their workspace.
CHUNK_TOKENS = (16_384, 32_768, 65_536)
# Values are made in pieces whose int64 temporaries fit a CPU's cache, or keep a GPU busy between launches.
GENERATOR_ELEMENTS = {"cpu": 2**17, "cuda": 2**24}
# The most elements in one tensor of the budget, and in one of the witnesses.
BUDGET_ELEMENTS = {"cpu": 2**21, "cuda": 2**25}
WITNESS_ELEMENTS = {"cpu": 2**23, "cuda": 2**25}
# The most elements of rows and of weights' gradients that each witness of a backward pass holds.
GRADIENT_ELEMENTS = {"cpu": 2**17, "cuda": 2**20}
# The most elements of weights that one batched matmul of the oracle decodes, and that stay decoded for a whole verdict.
BATCH_ELEMENTS = {"cpu": 2**18, "cuda": 2**23}
KEPT_ELEMENTS = 2**21
FEW_WITNESSES, WITNESSES = 8, 64
MOST_WITNESSED = 2048  # tokens at once, however narrow they are

# Past either limit on T·H or on T·k·H·I, about this many tokens are judged and not all.
_MOST_OUTPUTS, _MOST_PRODUCTS = 2**26, {"cpu": 2**35, "cuda": 2**39}
SAMPLED_TOKENS = 512


def is_sampled(tokens: int, top_k: int, hidden: int, intermediate: int, device_type: str) -> bool:
    products = tokens * top_k * hidden * intermediate
    return tokens > SAMPLED_TOKENS and (tokens * hidden > _MOST_OUTPUTS or products > _MOST_PRODUCTS[device_type])
