import pytest

from moecheck import Case, InputError, Supports, load_target
from moecheck.core.pins import Pins
from moecheck.runs.planning import moved_standard_cases, plan
from moecheck.runs.standard import STANDARD_CASES


@pytest.mark.parametrize(
    ("pins", "holds"),
    [
        (Pins(tokens=(1, 16)), lambda case: case.tokens in (1, 16)),
        (Pins(slots=0), lambda case: not case.ranks),
        (Pins(slots=3, rank=5), lambda case: case.ranks == (5, 5, 5)),
        (Pins(tp=3), lambda case: case.split.tp == 3),
        (Pins(fields={"hidden": 50, "intermediate": 7}), lambda case: (case.hidden, case.intermediate) == (50, 7)),
        (Pins(fields={"weight_format": "mxfp4"}), lambda case: case.weight_format == "mxfp4"),
        (Pins(fields={"experts": 2}), lambda case: case.experts == 2),
        (Pins(fields={"top_k": 10}), lambda case: case.top_k == 10),
        (Pins.of(weight_format="int4", group_size=128), lambda case: case.storage.group == 128),
        (Pins.of(zero_points=True, tp=2), lambda case: case.zero_points and case.tp == 2),
        (Pins.of(input_quantization="nvfp4"), lambda case: case.input_quantization == "nvfp4"),
        (Pins.of(input_quantization="fp8-group", tp=2), lambda case: case.intermediate % 256 == 0),
    ],
)
def test_a_pin_holds_for_every_standard_case(pins, holds):
    cases = plan(pins, "cpu").cases
    assert len(cases) >= 20
    assert all(map(holds, cases))


def test_the_ranks_of_a_split_cover_the_layer():
    (case,) = plan(Pins(tokens=(4,), ep=3, tp=2), "cpu", "mixtral").cases
    assert case.split.world == 6
    assert [e for rank in range(3) for e in case.split.local_experts(8, rank)] == list(range(8))


def test_a_prompt_needs_a_checkpoint():
    with pytest.raises(InputError, match="need --model with a checkpoint"):
        plan(Pins(), "cpu", "mixtral", prompt="text")


def test_a_targets_limits_are_named():
    case = Case(1, 48, 32, 8, 2, ranks=(64,))
    assert Supports().refusal(case) is None
    assert Supports(dtypes=("float16",)).refusal(case) == "bfloat16 is not supported (see Supports.dtypes)"
    assert Supports(hidden_multiple=32).refusal(case) == "H must be a multiple of 32"
    assert Supports(max_rank=32).refusal(case) == "the limit on rank is 32"


def test_a_target_file_is_read_afresh_and_may_import_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_kernel.py").write_text("LIMIT = 5")
    for limit in (1, 2):
        (tmp_path / "kernel.py").write_text(
            "import moecheck, neighbour_of_kernel\n"
            f"class Mine:\n  supports = moecheck.Supports(max_rank=neighbour_of_kernel.LIMIT + {limit})\n"
            "  def prepare(self, p): ..."
        )
        assert load_target(f"{tmp_path}/kernel.py:Mine").supports.max_rank == 5 + limit
    with pytest.raises(InputError, match="nothing called 'other'"):
        load_target(f"{tmp_path}/kernel.py:other")


def test_a_misspelt_limit_is_refused():
    with pytest.raises(InputError, match=r"Supports\.dtypes must list some of bfloat16"):
        Supports(dtypes=("bf16",))


ONLY_NVFP4_INPUTS = Supports(weight_formats=("nvfp4",), input_quantizations=("nvfp4",))


@pytest.mark.parametrize(
    ("pins", "supports"),
    [
        (Pins(), ONLY_NVFP4_INPUTS),
        (Pins(), Supports(weight_formats=("int4",), group_sizes=(128,))),
        (Pins.of(weight_format="int4"), Supports(weight_formats=("plain", "int4"), group_sizes=(64,))),
        (Pins.of(input_quantization="nvfp4"), ONLY_NVFP4_INPUTS),
    ],
)
def test_the_standard_cases_move_to_the_only_kind_that_a_target_takes(pins, supports):
    cases = moved_standard_cases(STANDARD_CASES[:23], pins, supports)
    assert [(str(case), supports.refusal(case)) for case in cases if supports.refusal(case)] == []
    assert all(map(pins.hold_for, cases))


def test_a_preset_gets_the_inputs_that_a_target_needs():
    (case,) = plan(Pins.of(tokens=1, weight_format="nvfp4"), "cpu", "mixtral", supports=ONLY_NVFP4_INPUTS).cases
    assert case.input_quantization == "nvfp4"


def test_the_layout_of_lora_b_needs_an_adapter():
    with pytest.raises(InputError, match="needs --adapter"):
        plan(Pins(), "cpu", "mixtral", lora_b_layout="by-expert")


def test_a_presets_limit_does_not_outlive_its_activation():
    (clamped,), (plain,) = (
        plan(Pins.of(tokens=1, **pins), "cpu", "deepseek-v4").cases for pins in ({}, {"activation": "silu"})
    )
    assert (clamped.activation_parameters, plain.activation_parameters) == ((10.0,), ())


def test_a_presets_nvfp4_gets_one_global_scale_only_where_the_target_needs_that():
    pins = Pins((1,), fields={"weight_format": "nvfp4"})
    for excludes in ({}, {"one scale": {"unequal_global_scales": True}}):
        supports = Supports(weight_formats=("nvfp4",), excludes=excludes)
        (case,) = plan(pins, "cpu", "granite-3.1-1b-a400m", supports=supports).cases
        assert (case.equal_global_scales, supports.refusal(case)) == (bool(excludes), None)
