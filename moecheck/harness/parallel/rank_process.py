"""One torch.distributed rank: it builds its own part of each case, runs the target, and joins in the sum."""

import functools
import json
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from moecheck import interpreter
from moecheck.core.case import Case
from moecheck.core.case_parts import Split
from moecheck.core.problem import Problem
from moecheck.core.target import Target
from moecheck.harness.calling import Ended, one_call, out_of_memory
from moecheck.harness.launches import launches
from moecheck.harness.loading import load_target
from moecheck.harness.parallel.parts import given_to
from moecheck.inputs.building import build


class _Group:
    """Gloo gets its tensors on the CPU, wherever they lie."""

    def __init__(self, process_group: Any) -> None:
        self.process_group = process_group
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)

    def all_gather(self, tensor: Tensor, dim: int = -1) -> Tensor:
        parts = [self._copy(tensor) for _ in range(self.size)]
        dist.all_gather(parts, self._copy(tensor), self.process_group)
        return torch.cat(parts, dim).to(tensor.device)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        total = self._copy(tensor)
        dist.all_reduce(total, group=self.process_group)
        return total.to(tensor.device)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        outgoing = self._copy(rows)
        incoming = outgoing.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(incoming, outgoing, received, sent, self.process_group)
        return incoming.to(rows.device)

    def _copy(self, tensor: Tensor) -> Tensor:
        device = "cpu" if dist.get_backend() == "gloo" else tensor.device
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


@functools.cache
def _groups(ep: int, tp: int) -> tuple[_Group, _Group]:
    """This rank's expert-parallel and tensor-parallel groups. Every rank must make every group, in one order."""
    across = [dist.new_group(list(range(first, ep * tp, tp))) for first in range(tp)]
    within = [dist.new_group(list(range(first, first + tp))) for first in range(0, ep * tp, tp)]
    return _Group(across[dist.get_rank() % tp]), _Group(within[dist.get_rank() // tp])


def _run(case: Case, target: Target, device: torch.device) -> dict[str, Tensor]:
    """This rank's part of the output, and the sum: all of it, or after an all-to-all the rows of its own tokens."""
    assert case.split is not None
    across, within = _groups(case.split.ep, case.split.tp)
    p = given_to(build(case, device), case.split, dist.get_rank(), within)
    if case.split.transport == "all-reduce":
        part = one_call(target, p, device)
        return {"part": part, "sum": _Group(dist.group.WORLD).all_reduce(part)}
    part, own_rows = _dispatch_and_combine(case.split, p, target, across)
    return {"part": part, "sum": within.all_reduce(own_rows)}


def _dispatch_and_combine(split: Split, p: Problem, target: Target, across: _Group) -> tuple[Tensor, Tensor]:
    """Each rank starts with a run of the tokens, and sends each to the ranks that hold one of its experts."""
    own = torch.arange(p.tokens, device=p.x.device).tensor_split(split.ep)[across.rank]
    has_shared = across.all_gather(own.new_tensor([p.shared is not None])).tolist()
    for_rank = []
    for rank in range(split.ep):
        theirs = own.new_tensor(split.local_experts(p.experts, rank))
        for_rank.append(own if has_shared[rank] else own[torch.isin(p.topk_ids[own].long(), theirs).any(1)])
    leaving, sent, one_each = torch.cat(for_rank), [len(tokens) for tokens in for_rank], [1] * split.ep
    received = across.all_to_all(own.new_tensor(sent), one_each, one_each).tolist()
    names = p.token_fields
    arrived: dict[str, Any] = {name: across.all_to_all(getattr(p, name)[leaving], sent, received) for name in names}

    output = one_call(target, replace(p, **arrived), p.x.device)
    total = p.x.new_zeros(p.x.shape)
    for tokens, rows in zip(for_rank, across.all_to_all(output, received, sent).split(sent), strict=True):
        total[tokens] += rows
    part = p.x.new_zeros(p.x.shape).index_copy_(0, across.all_to_all(leaving, sent, received), output)
    return part, total[own]


def serve(connection: Connection) -> None:
    def send(kind: str, **values: Any) -> None:
        connection.send_bytes(json.dumps({"kind": kind, **values}).encode())

    settings = json.loads(connection.recv_bytes())
    device = torch.device(settings["device"])
    torch.set_num_threads(1)
    if device.type == "cpu":
        interpreter.enable()
    else:
        torch.cuda.set_device(device)
    launches().watch_compiling(lambda: send("compiling"), lambda: send("compiled"))
    dist.init_process_group(settings["backend"], settings["store"], rank=settings["rank"], world_size=settings["world"])
    target = load_target(settings["target"])
    send("ready")
    while True:
        case = Case.from_json(connection.recv_bytes())
        try:
            tensors = _run(case, target, device)
        except Ended as ended:
            send("ended", arguments=ended.args)
        except (RuntimeError, MemoryError) as error:
            if not (reason := out_of_memory(error)):
                raise
            send("ended", arguments=("oom", reason))
        else:
            send("done", kernels=launches().take()[0])
            connection.send_bytes(save({name: each.cpu().contiguous().clone() for name, each in tensors.items()}))
            if device.type == "cuda":
                del tensors
                torch.cuda.empty_cache()


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
