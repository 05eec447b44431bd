"""Running a case with every config of the target's autotuned Triton kernels. On another card any may be the fastest."""

import functools
import traceback
from collections import defaultdict
from collections.abc import Callable, Generator
from typing import Any

from triton import Config
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from moecheck.interpreter.dispatch import is_for_the_cpu
from moecheck.interpreter.patching import wrap

_ALWAYS_ALL, _IN_ROTATION = 8, 2
_AFTER_A_TRIAL = -1  # the number of the round in which the interpreter imitates the autotuner's trial launches


def rules_out_config(error: BaseException) -> bool:
    """Whether the autotuner would pass over a config for this, and not raise it."""
    if isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError):
        return True
    frames = traceback.extract_tb(error.__cause__.__traceback__) if error.__cause__ else []
    return bool(frames) and frames[-1].name.endswith("static_assert")  # as the interpreter has it


class Sweep:
    """A process has one, which `sweep()` gives. In round n, each autotuned launch takes its n-th config."""

    def __init__(self) -> None:
        self.on_new_round: Callable[[], None] = lambda: None
        self.on_tactic: Callable[[str], None] = lambda name: None  # as one begins, and with no name as it ends
        self.may_rotate = False
        self.first_config_only = False  # to see whether a target runs at all
        self.in_round: dict[str, list[str]] = defaultdict(list)  # the configs that each kernel ran with
        self._active = self._interpreted = False
        self._round: int | None = None  # None: the autotuner chooses
        self._rounds = self._suspect = 0
        self._judged: set[tuple[str, str]] = set()  # kernels and configs, on any case so far
        self._has_new = False  # whether this case has met a config that is not among those
        wrap(Autotuner, "run", self._launch)

    def rounds(self, case_id: str) -> Generator[None, None, None]:
        """One round for a target that tunes nothing. On a GPU the first is the autotuner's own, whose trial launches
        can go wrong too; in the interpreter the last imitates those. Whoever stops early has found that round wrong."""
        self._active, self._round, self._rounds, self._has_new = True, 0 if self.first_config_only else None, 0, False
        done: set[int | None] = set()
        try:
            while True:
                self.in_round = defaultdict(list)
                yield
                done.add(self._round)
                self._judged.update((kernel, each) for kernel, labels in self.in_round.items() for each in labels)
                if not (left := [number for number in self._wanted(case_id) if number not in done]):
                    return
                self._round = left[0]
                self.on_new_round()
        except GeneratorExit:
            self._suspect = max(0, self._round or 0)
            raise
        finally:
            self._active = False

    @property
    def is_first_config(self) -> bool:
        """True too of the autotuner's own round, which that of the first config follows if there is any."""
        return not self._round

    @property
    def is_after_a_trial(self) -> bool:
        return self._round == _AFTER_A_TRIAL

    def _wanted(self, case_id: str) -> list[int]:
        """The interpreter would take hours over a hundred configs for every case. So once each has been judged, a
        case takes the first and a few that its id chooses."""
        numbers = sorted(range(self._rounds), key=lambda number: (number != 0, number != self._suspect))
        if self.first_config_only:
            return []
        if not self._interpreted or not numbers:
            return numbers
        if not self.may_rotate or self._has_new:
            return [*numbers, _AFTER_A_TRIAL]
        if self._rounds <= _ALWAYS_ALL:
            return numbers
        chosen = {0, self._suspect, *((int(case_id, 16) + n) % self._rounds for n in range(_IN_ROTATION))}
        return [number for number in numbers if number in chosen]

    def _launch(self, run: Callable[..., Any], tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        if not self._active or len(tuner.configs) == 1:
            return run(tuner, *args, **kwargs)
        self._interpreted = is_for_the_cpu(args, kwargs)
        if self._interpreted and self._round is None:
            self._round = 0
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        pruned = tuner.prune_configs(kwargs)
        configs = list({self._label(config): config for config in pruned}.values())
        is_tried_first = self.is_after_a_trial and len(pruned) > 1
        self._rounds = max(self._rounds, len(configs))
        offered = {(tuner.base_fn.__name__, self._label(config)) for config in configs}
        self._has_new |= not offered <= self._judged
        if self._round is None or not configs:
            return run(tuner, *args, **kwargs)
        first = max(0, self._round) % len(configs)
        *candidates, last = configs[first:] + configs[:first]
        for config in candidates:
            try:
                return self._launch_with(config, tuner, args, kwargs, is_tried_first)
            except Exception as error:
                if not rules_out_config(error):
                    raise
                self.in_round[tuner.base_fn.__name__].remove(self._label(config))
                self._judged.add((tuner.base_fn.__name__, self._label(config)))  # or it would stay new for ever
        return self._launch_with(last, tuner, args, kwargs, is_tried_first)

    def _launch_with(
        self, config: Config, tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any], is_tried_first: bool
    ) -> Any:
        if self._label(config) not in (labels := self.in_round[tuner.base_fn.__name__]):
            labels.append(self._label(config))
        tuner.best_config = config
        named = {**tuner.nargs, **kwargs, **config.all_kwargs()}
        config_hook = config.pre_hook or (lambda _: None)
        if is_tried_first:  # with the hooks behind `reset_to_zero` and `restore_value`, in the autotuner's order
            config_hook(named)
            tuner.pre_hook(named)
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
            tuner.post_hook(named, exception=None)
            tuner.pre_hook(named, reset_only=True)
        config_hook(named)
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    def _label(self, config: Config) -> str:
        """Warps and stages change nothing in the interpreter, so there configs that differ only in them are one."""
        settings = config.kwargs if self._interpreted else config.all_kwargs()
        if config.pre_hook is not None:
            hook = getattr(config.pre_hook, "__code__", None)
            settings = settings | {"pre_hook": f"{hook.co_name}:{hook.co_firstlineno}" if hook else "set"}
        return ", ".join(f"{name}={value}" for name, value in settings.items()) or "any"


@functools.cache
def sweep() -> Sweep:
    return Sweep()
