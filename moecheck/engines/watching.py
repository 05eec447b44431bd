"""`moecheck.watch`: judge a running model's MoE calls as they happen."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from moecheck.core.case_parts import AdapterFile
from moecheck.core.errors import InputError
from moecheck.engines import transformers
from moecheck.engines.auditing import audit_call
from moecheck.engines.calls import CallResult, EngineCall
from moecheck.engines.files import ModelFiles
from moecheck.engines.sglang import listening as sglang
from moecheck.engines.vllm import listening as vllm
from moecheck.oracle.verdict import name_indices

AUDIT_VERSION = 1
_STATUSES = ("pass", "fail", "inconclusive", "skip")
_SIDES = {
    "loader": "its weights were loaded wrongly",
    "kernel": "its kernel computes wrongly",
    "both": "its weights were loaded wrongly, and its kernel computes wrongly too",
    "": "either its loader or its kernel is wrong",
}

Adapter = str | os.PathLike[str] | AdapterFile


@dataclass
class Seen:
    """True only if every layer was judged, and every judged call passed."""

    results: list[CallResult] = field(default_factory=list)  # in the order of the calls
    calls: int = 0  # of any layer's experts, judged or not

    def __bool__(self) -> bool:
        return bool(self.results) and all(self.results)

    @property
    def first_failure(self) -> CallResult | None:
        """In the earliest layer. Each layer is judged on the input that it really got, so later ones stand alone."""
        return min((each for each in self.results if each.status == "fail"), key=lambda each: each.layer, default=None)

    def __str__(self) -> str:
        layers = {
            status: sorted({each.layer for each in self.results if each.status == status}) for status in _STATUSES
        }
        if (first := self.first_failure) is not None:
            others = f" Later ones that fail: {name_indices(layers['fail'][1:])}." * (len(layers["fail"]) > 1)
            return f"Layer {first.layer} is the first to depart, in {first.back_end}: {_SIDES[first.side]}.{others}"
        judged = sum(each.status != "skip" for each in self.results)
        if self:
            back_ends = "; ".join(dict.fromkeys(each.back_end for each in self.results))
            verdict = f"All {len(layers['pass'])} MoE layers are right; {judged} of {self.calls} calls were judged."
            return f"{verdict} They ran in {back_ends}."
        unsure = sorted({*layers["skip"], *layers["inconclusive"]})
        reason = next((each.reason for each in self.results if not each), "the model did not run")
        return f"No call failed, but layers {name_indices(unsure)} could not be judged: {reason}."


class _Auditor:
    """A layer's first call is judged, and each later one with other adapters than the last, or of a new size."""

    def __init__(self, files: ModelFiles, out: Path | None, tokens: int, calls: int) -> None:
        self.seen, self._files, self._out, self._tokens, self._most_calls = Seen(), files, out, tokens, calls
        self._judged: Counter[int] = Counter()
        self._last: dict[int, tuple[Hashable, set[Hashable]]] = {}  # a layer's adapters, and the sizes judged since

    def __call__(self, layer: int, make_call: Callable[[], EngineCall]) -> None:
        self.seen.calls += 1
        if self._judged[layer] >= self._most_calls:
            return
        try:
            call = make_call()
            if not len(call.x) or not self._is_new(call):
                return
            with torch.no_grad(), torch.autocast(call.x.device.type, enabled=False):
                result = audit_call(call, self._files, self._tokens, self._out)
        except InputError as error:
            result = CallResult(layer, "skip", str(error))
        if result.status != "skip" or result not in self.seen.results:
            self._judged[layer] += 1
            self.seen.results.append(result)

    def _is_new(self, call: EngineCall) -> bool:
        """An engine chooses its kernel and its tiles by the number of tokens."""
        adapters = frozenset(call.adapters.unique().tolist()), call.slots
        size = len(call.x).bit_length() // 2, call.back_end
        if call.layer not in self._last or self._last[call.layer][0] != adapters:
            self._last[call.layer] = adapters, set()
        sizes = self._last[call.layer][1]
        is_new = size not in sizes
        sizes.add(size)
        return is_new

    def finish(self) -> None:
        for layer in (layer for layer in self._files.layers if not self._judged[layer]):
            self.seen.results.append(CallResult(layer, "skip", "the experts were never called"))
        if self._out:
            rows = [asdict(each) for each in self.seen.results]
            record = {"version": AUDIT_VERSION, "summary": str(self.seen), "calls": self.seen.calls, "results": rows}
            (self._out / "audit.json").write_text(json.dumps(record, indent=1, default=str))


@contextlib.contextmanager
def watch(
    model: Any,
    checkpoint: str | os.PathLike[str],
    adapters: Sequence[Adapter] | Mapping[str, Adapter] = (),
    out: str | os.PathLike[str] | None = None,
    tokens: int = 16,
    calls: int = 8,
) -> Iterator[Seen]:
    """Judge the MoE calls that `model` makes within the block, against the files and never against its own weights.

    At most `calls` of each layer are judged, on at most `tokens` each. Failing calls are saved in the folder `out`.
    """
    if not (isinstance(model, torch.nn.Module) or hasattr(model, "llm_engine") or sglang.is_sglang(model)):
        raise InputError(
            f"watch takes a transformers model, vLLM's LLM, or SGLang's ModelRunner; got a {type(model).__name__}"
        )
    if isinstance(adapters, str | os.PathLike | AdapterFile):
        raise InputError("adapters is a list of folders, or a dict from the model's names for them to folders")
    if min(tokens, calls) < 1:
        raise InputError("tokens and calls must be at least 1")
    given = list(adapters.values() if isinstance(adapters, Mapping) else adapters)
    files = [each if isinstance(each, AdapterFile) else AdapterFile(os.fspath(each), 0) for each in given]
    folder = None if out is None else Path(out)
    auditor = _Auditor(ModelFiles(os.fspath(checkpoint), files), folder, tokens, calls)
    if folder:
        if (folder / "audit.json").exists():
            raise InputError(f"{folder} holds an audit, which is not overwritten: give another folder")
        folder.mkdir(parents=True, exist_ok=True)
    names = list(adapters) if isinstance(adapters, Mapping) else len(files)
    if isinstance(model, torch.nn.Module):
        listening = transformers.listening(model, names, auditor)
    else:
        engine = sglang if sglang.is_sglang(model) else vllm
        listening = engine.listening(model, [each.path for each in files], auditor)
    try:
        with listening:
            yield auditor.seen
    finally:
        auditor.finish()
