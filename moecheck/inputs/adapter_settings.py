"""What an adapter's config says about the layer. Each setting that changes it is applied, or refused by name."""

import math
import re
from typing import Any

from moecheck.core.case import MAX_RANK
from moecheck.inputs.adapter_folder import AdapterFolder

_OTHER_FORMULA = "which is not the formula that is judged"
# The settings of PEFT's LoraConfig under which the layer is not W·x + scale·B·A·x with the checkpoint's W.
REFUSED = {
    "use_dora": ("DoRA", _OTHER_FORMULA),
    "use_qalora": ("QALoRA", _OTHER_FORMULA),
    "use_bdlora": ("BD-LoRA", _OTHER_FORMULA),
    "lora_bias": ("a bias on lora_B", _OTHER_FORMULA),
    "kasa_config": ("KaSA", "which truncates the base weights and puts a diagonal between the factors"),
    "arrow_config": ("Arrow", "which mixes other adapters for each token"),
    "alora_invocation_tokens": ("aLoRA", "which applies only from those tokens on"),
    "layer_replication": ("a new stack of layers", "so its layer numbers are not the checkpoint's"),
}
# Values of init_lora_weights, by whether they subtract the first B·A from the base weights.
_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_UNSLOTH_LAYOUTS = {"rank_major": "interleaved", "grouped_by_expert": "by-expert"}
_UNSLOTH_RECORD = "unsloth_fused_expert_lora"


class AdapterSettings:
    """A `key` is the full name of an adapted module or parameter, which PEFT's patterns are matched against."""

    def __init__(self, folder: AdapterFolder) -> None:
        self._folder, self._config = folder, folder.config
        if (kind := str(self._config.get("peft_type", "LORA"))).upper() != "LORA":
            raise folder.error(f"is of type {kind:.40}, and only LoRA can be read")
        for setting, (name, reason) in REFUSED.items():
            # An empty object stands for that variant with its defaults.
            if self._config.get(setting) or self._config.get(setting) == {}:
                raise folder.error(f"uses {name} ({setting}), {reason}")
        self._check_initialization()
        self._rslora = self._typed(self._config, "use_rslora", bool)
        self._scales_ranks = self._typed(folder.automodel_config(), "moe_rank_scaling", bool)

    def rank(self, key: str, stored: float) -> int:
        """With moe_rank_scaling, NeMo AutoModel gives experts a lower rank than r: the `stored` one."""
        rank = self._number("r", "rank_pattern", key)
        if self._scales_ranks and stored < rank:
            rank = int(stored)
        if type(rank) is not int or not 1 <= rank <= MAX_RANK:
            raise self._folder.error(f"has a rank of {rank}; it must be an integer from 1 to {MAX_RANK}")
        return rank

    def scale(self, key: str, rank: int) -> float:
        return self._number("lora_alpha", "alpha_pattern", key) / (math.sqrt(rank) if self._rslora else rank)

    def targets_parameter(self, key: str) -> bool:
        return any(f".{key}".endswith(f".{each}") for each in self._typed(self._config, "target_parameters", list))

    def lora_b_layout(self, parameter: str, given: str | None) -> str:
        """The order of a fused lora_B's columns, from Unsloth's record of it, or the user's word, or else PEFT's."""
        mapping = self._typed(self._config, "auto_mapping", dict)
        recorded = self._recorded_layout(self._config, parameter) or self._recorded_layout(mapping, parameter)
        if recorded and given and recorded != given:
            raise self._folder.error(f"records a lora_B that is {recorded}, but --lora-b-layout is {given}")
        if not recorded and not given and mapping.get("unsloth_fixed"):
            raise self._folder.error(
                "was saved by Unsloth with no lora_B_layout, and shapes do not show the order of lora_B's columns. "
                "Give --lora-b-layout by-expert if Unsloth's own MoE forward trained it, as is the default before "
                "2026.9.6, or --lora-b-layout interleaved if PEFT's did"
            )
        return recorded or given or "interleaved"

    def _recorded_layout(self, source: dict[str, Any], parameter: str) -> str | None:
        record = self._typed(source, _UNSLOTH_RECORD, dict)
        if (of_a := record.get("lora_A_layout", "grouped_by_expert")) != "grouped_by_expert":
            raise self._folder.error(f"has a lora_A_layout of {of_a!r:.60}; only grouped_by_expert can be read")
        own = self._typed(self._typed(record, "parameters", dict), parameter, dict)
        layout = own.get("lora_B_layout") or record.get("lora_B_layout") or source.get("lora_B_layout")
        if layout is None:
            return None
        if str(layout) not in _UNSLOTH_LAYOUTS:
            known = " and ".join(_UNSLOTH_LAYOUTS)
            raise self._folder.error(f"has a lora_B_layout of {layout!r:.60}; only {known} can be read")
        return _UNSLOTH_LAYOUTS[layout]

    def _check_initialization(self) -> None:
        method = self._config.get("init_lora_weights")
        if isinstance(method, bool | None) or str(method).lower() in _KEEP_THE_BASE:
            return
        if str(method).lower().startswith(_CHANGE_THE_BASE):
            way_out = "Set it to true if --model holds the changed weights"
            if method != "loftq":
                way_out += ", or have PEFT save the adapter with path_initial_model_for_weight_conversion"
            raise self._folder.error(
                f"has an init_lora_weights of {method!r:.60}, which changes the base weights before training. {way_out}"
            )
        raise self._folder.error(
            f"has an unknown init_lora_weights of {method!r:.60}. Set it to true if it leaves the base weights alone"
        )

    def _number(self, name: str, patterns: str, key: str) -> Any:
        """The first pattern that matches the end of the key wins, as in PEFT."""
        table = self._typed(self._config, patterns, dict)
        try:
            matching = (value for pattern, value in table.items() if re.match(rf"(.*\.)?({pattern})$", key))
            value = next(matching, self._config.get(name))
        except re.error as error:
            raise self._folder.error(f"has a key in {patterns} that is no regular expression: {error}") from None
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
            raise self._folder.error(f"needs a number for {name} in {self._folder.CONFIG}; got {value!r:.60}")
        return value

    def _typed(self, source: dict[str, Any], name: str, kind: type) -> Any:
        """The setting, or the empty value of its type if it is missing or null."""
        value = source.get(name)
        if value is None:
            return kind()
        if not isinstance(value, kind):
            wanted = {bool: "true or false", list: "a list", dict: "a JSON object"}[kind]
            raise self._folder.error(f"needs {wanted} for {name}; got {value!r:.60}")
        return value
