"""`moecheck audit`."""

import contextlib
import functools
import json
import math
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text
from typer import Option

from moecheck import serving as plugin
from moecheck.cli.display import console, say, say_outcome, status_text
from moecheck.cli.options import Device
from moecheck.core.case import DTYPES
from moecheck.core.errors import InputError
from moecheck.system.host import format_bytes, free_host_bytes

if TYPE_CHECKING:
    from moecheck.engines.calls import CallResult
    from moecheck.engines.watching import Seen

_ENGINES = ("transformers", "vllm", "sglang")
_PROMPT = "A kernel is right only when every token, expert and adapter gives the answer that the formula gives."
_DECADE = 8  # characters of the picture, which runs from a tenth of the budget to a thousand times it


def audit(
    model: Annotated[str, Option(help="A checkpoint's folder or hub id.")],
    engine: Annotated[str, Option(help=", ".join(_ENGINES))] = "transformers",
    adapter: Annotated[list[str] | None, Option(help="A PEFT adapter's folder. Repeatable.")] = None,
    prompt: Annotated[list[str] | None, Option(help="Text for the model. Repeatable.")] = None,
    back_end: Annotated[
        str | None, Option(help="The engine's name for its experts' kernel, such as grouped_mm.")
    ] = None,
    engine_arg: Annotated[
        list[str] | None,
        Option(help="NAME=VALUE for vLLM's LLM or SGLang's ServerArgs, such as enforce_eager=true. Repeatable."),
    ] = None,
    log_probs: Annotated[
        bool, Option(help="Also compare the whole model with transformers, if that fits into the host's memory.")
    ] = True,
    dtype: Annotated[str, Option(help=", ".join(DTYPES))] = "bfloat16",
    tokens: Annotated[int, Option(min=1, max=1024, help="Judged of each call.")] = 16,
    device: Device = "auto",
    out: Annotated[Path | None, Option(help="A folder for the results and the failing calls.")] = None,
) -> None:
    """Start an engine, run the prompts with each adapter and with none, and judge its MoE calls against the files."""
    for option, value, known in (("--engine", engine, _ENGINES), ("--dtype", dtype, DTYPES)):
        if value not in known:
            raise InputError(f"{option} must be one of {', '.join(known)}; got {value!r:.60}")

    arguments = dict(map(_engine_argument, engine_arg or ()))
    if arguments and engine == "transformers":
        raise InputError("--engine-arg is for --engine vllm or sglang")
    if prompt and engine == "sglang":
        raise InputError("--engine sglang runs the MoE layers alone, on seeded inputs, so it takes no --prompt")

    from moecheck.core.case_parts import AdapterFile
    from moecheck.core.dtypes import TORCH_DTYPES
    from moecheck.engines import transformers
    from moecheck.engines.files import ModelFiles
    from moecheck.engines.sglang import serving as sglang
    from moecheck.engines.vllm import serving
    from moecheck.engines.watching import watch
    from moecheck.inputs.capture import tokenize
    from moecheck.inputs.checkpoint import Checkpoint
    from moecheck.system.device import pick_device

    adapters = adapter or []
    ModelFiles(model, [AdapterFile(path, 0) for path in adapters])  # what cannot be judged is refused before loading
    prompts = [] if engine == "sglang" else [tokenize(Checkpoint(model), text) for text in prompt or [_PROMPT]]
    folder = out or Path(tempfile.mkdtemp(prefix="moecheck-"))
    run: Callable[[], Any]
    if engine == "sglang":
        arguments |= {"moe_runner_backend": back_end} if back_end else {}
        network = sglang.load(model, adapters, TORCH_DTYPES[dtype], pick_device(device), arguments)
        run = functools.partial(sglang.run, network, tokens)
    elif engine == "vllm":
        arguments |= {"moe_backend": back_end} if back_end else {}
        network = serving.load(model, adapters, TORCH_DTYPES[dtype], max(map(len, prompts)), arguments)
        run, score = (functools.partial(each, network, adapters, prompts) for each in (serving.run, serving.log_probs))
    else:
        network = transformers.load(model, adapters, TORCH_DTYPES[dtype], pick_device(device), back_end)
        run, score = (functools.partial(each, network, prompts) for each in (transformers.run, transformers.log_probs))
    with watch(network, model, adapters, folder, tokens, calls=(len(prompts) + 2) * (len(adapters) + 1)) as seen:
        run()
    _show(seen)
    if log_probs and prompts:
        _show_log_probs(score, model, adapters, prompts)
    status = 1 if seen.first_failure is not None else 0 if seen else 2
    others = {each.layer for each in seen.results if plugin.EXPERTS_CLASS not in each.back_end}
    if status == 0 and engine == "vllm" and plugin.is_on() and others:
        say_outcome(2, f"{plugin.SETTING} is set, but the plugin did not serve {len(others)} of the layers. {seen}")
        raise typer.Exit(2)
    say_outcome(status, str(seen))
    raise typer.Exit(status)


def _engine_argument(text: str) -> tuple[str, Any]:
    """A value that is no JSON is text."""
    name, equals, value = text.partition("=")
    if not equals or not name.replace("-", "_").isidentifier():
        raise InputError(f"--engine-arg takes NAME=VALUE; got {text!r:.80}")
    with contextlib.suppress(ValueError):
        value = json.loads(value)
    return name.replace("-", "_"), value


def _show_log_probs(score: Callable[[], Any], model: str, adapters: list[str], prompts: list[list[int]]) -> None:
    from moecheck.engines.log_probs import distances, needed_bytes

    try:
        if max(map(len, prompts)) < 2:
            raise InputError("no prompt has a second token")
        if (needed := needed_bytes(model)) > free_host_bytes():
            raise InputError(f"the model needs about {format_bytes(needed)} in float32")
        rows = distances(score(), model, adapters, prompts)
    except InputError as error:
        say(f"Log-probabilities were left out: {error}.\n")
        return
    say("Mean distance of the prompts' log-probabilities from float32 transformers, in nats:")
    say(f"{'engine':>10}{'bfloat16 transformers':>24}{'without the adapter':>22}", "dim")
    for row in rows:
        effect = f"{row.effect:.3g}" if row.adapter else "-"
        say(f"{row.engine:>10.3g}{row.noise:>24.3g}{effect:>22}  {row.adapter or 'no adapter'}")
    say()


def _show(seen: "Seen") -> None:
    say(f"layer  {'status':<13}{'budget':>7}  {'0.1':<{_DECADE}}{'1':<{_DECADE}}{'10':<{_DECADE}}100", "dim")
    for layer in sorted({each.layer for each in seen.results}):
        own = [each for each in seen.results if each.layer == layer]
        console.print(_row(max(own, key=lambda each: (each.status == "fail", not each, each.budget_used or 0))))
    say()
    if (first := seen.first_failure) is not None:
        say(f"Layer {first.layer}, on {first.tokens} tokens with {', '.join(first.adapters) or 'no adapter'}:")
        say(f"  {first.reason}")
        if first.file:
            say(f"  {shlex.join(['moecheck', 'replay', str(first.file)])}")
            say("  That file holds some of your weights and activations.\n")


def _row(result: "CallResult") -> Text:
    used = result.budget_used or 0
    length = round(_DECADE * min(4, math.log10(max(used, 0.1) * 10)))
    bar = ("█" * length).ljust(_DECADE)[:_DECADE] + "│" + "█" * (length - _DECADE)
    figure = f"{used:.2f}" if used < 100 else f"{min(used, 99999):.0f}"
    return Text.assemble(
        f"{result.layer:>5}  ", status_text(result.status, 13), f"{figure:>7}  {bar} {result.side}".rstrip()
    )
