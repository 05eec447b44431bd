"""Starting vLLM's engine in this process, and giving it requests."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moecheck import serving as plugin
from moecheck.core.dtypes import dtype_name
from moecheck.core.errors import InputError
from moecheck.engines.vllm.graphs import recording_graphs
from moecheck.inputs.adapter_folder import AdapterFolder
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.targets.vllm import library
from moecheck.targets.vllm.served import BUFFER_RANKS

_NEW_TOKENS = 2  # so that there is a step of decoding
_CACHE_BYTES = 2**30  # vLLM would otherwise fill the card, and leave the oracle no room


def load(
    checkpoint: str, adapters: Sequence[str], dtype: torch.dtype, longest_prompt: int, arguments: Mapping[str, Any]
) -> Any:
    """`arguments` are the user's own for `LLM`, and take the place of these."""
    library.folder()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING" if plugin.is_on() else "ERROR")  # it says why it declines
    usual: dict[str, Any] = {
        "dtype": dtype_name(dtype),
        "skip_tokenizer_init": True,
        "max_model_len": longest_prompt + _NEW_TOKENS,
        "max_num_seqs": 16,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": _CACHE_BYTES,
        "load_format": "safetensors",
    }
    try:
        from vllm import LLM

        with recording_graphs():
            return LLM(checkpoint, **usual | _for_adapters(checkpoint, adapters) | dict(arguments))
    except InputError:
        raise
    except Exception as error:  # its validators, each family's code and each back end have their own ways to fail
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        raise InputError(f"vLLM could not start with {checkpoint} ({cause})") from error


def run(llm: Any, adapters: Sequence[str], prompts: Sequence[Sequence[int]]) -> None:
    """Every prompt with every adapter and with none, in one batch. Then each adapter alone, under a new id, in the
    order in which it takes over another's slot."""
    _generate(llm, prompts, [None, *(_request(number + 1, path) for number, path in enumerate(adapters))])
    for number, path in enumerate(adapters, 1):  # so that they are evicted in this order
        _generate(llm, prompts[:1], [_request(number, path)], max_tokens=1)
    for number, path in enumerate([*adapters[1:], *adapters[:1]], len(adapters) + 1):
        _generate(llm, prompts[:1], [_request(number, path)])


def log_probs(llm: Any, adapters: Sequence[str], prompts: Sequence[Sequence[int]]) -> list[Tensor]:
    """Of every prompt's tokens after its first: with no adapter, and then with each."""
    found = []
    for request in (None, *(_request(number + 1, path) for number, path in enumerate(adapters))):
        outputs = _generate(llm, prompts, [request], prompt_logprobs=0)
        pairs = (
            zip(ids[1:], each.prompt_logprobs[1:], strict=True) for ids, each in zip(prompts, outputs, strict=True)
        )
        found.append(torch.tensor([choices[token].logprob for prompt in pairs for token, choices in prompt]))
    return found


def _for_adapters(checkpoint: str, adapters: Sequence[str]) -> dict[str, Any]:
    if not adapters:
        return {}
    configs = [AdapterFolder(path).config for path in adapters]
    rank = max(max([each.get("r", 1), *(each.get("rank_pattern") or {}).values()]) for each in configs)
    # gpt-oss takes adapters of fused experts as they are. For other models vLLM must be told to convert them.
    is_native = Checkpoint(checkpoint).config.get("model_type") == "gpt_oss"
    return {
        "enable_lora": True,
        "max_loras": len(adapters),
        "max_lora_rank": next((size for size in BUFFER_RANKS if size >= rank), rank),
        "enable_mixed_moe_lora_format": not is_native and any(map(_is_fused, adapters)),
    }


def _is_fused(adapter: str) -> bool:
    return not any(re.search(r"experts\.\d+\.", name) for name in AdapterFolder(adapter).files)


def _request(number: int, path: str) -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest(str(number), number, path, is_3d_lora_weight=_is_fused(path))


def _generate(llm: Any, prompts: Sequence[Sequence[int]], requests: Sequence[Any], **sampling: int) -> list[Any]:
    from vllm import SamplingParams

    try:
        return llm.generate(
            [{"prompt_token_ids": list(ids)} for _ in requests for ids in prompts],
            SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **{"max_tokens": _NEW_TOKENS} | sampling),
            lora_request=[request for request in requests for _ in prompts] if any(requests) else None,
            use_tqdm=False,
        )
    except (ValueError, RuntimeError, AssertionError) as error:  # such as an adapter that it cannot load
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        raise InputError(f"vLLM could not serve the prompts ({cause})") from error
