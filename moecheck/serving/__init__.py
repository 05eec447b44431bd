"""The vLLM plugin, which serves routed experts with `moecheck.optimized`. vLLM calls `register` as it starts."""

import os

SETTING = "MOECHECK_VLLM"
EXPERTS_CLASS = "MoecheckExperts"  # by name, since importing it imports vLLM


def is_on() -> bool:
    return os.environ.get(SETTING, "0").lower() not in ("", "0", "false")


def register() -> None:
    if is_on():
        from moecheck.serving import routed, slots  # noqa: F401  (importing them installs them)
