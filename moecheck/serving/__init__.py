"""The vLLM plugin, which serves routed experts with `moecheck.optimized`. vLLM calls `register` as it starts."""

import os

SETTING = "MOECHECK_VLLM"


def register() -> None:
    if os.environ.get(SETTING, "0").lower() not in ("", "0", "false"):
        from moecheck.serving import routed, slots  # noqa: F401  (importing them installs them)
