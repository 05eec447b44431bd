"""What each rank of a split is given, and what it owes."""

from moecheck.core.case_parts import Split
from moecheck.core.parallel import expert_shard, fully_sharded, fully_sharded_part, tensor_shard
from moecheck.core.problem import Group, Problem
from moecheck.oracle.verdict import name_indices


def given_to(whole: Problem, split: Split, rank: int, group: Group) -> Problem:
    p = _experts_of(whole, split, rank)
    return fully_sharded(p, group) if split.sharded_adapters else tensor_shard(p, rank % split.tp, split.tp)


def owed_by(whole: Problem, split: Split, rank: int) -> Problem:
    """A problem that can be judged by itself, and whose answer is that rank's part."""
    part = fully_sharded_part if split.sharded_adapters else tensor_shard
    return part(_experts_of(whole, split, rank), rank % split.tp, split.tp)


def describe_rank(experts: int, split: Split, rank: int) -> str:
    local = split.local_experts(experts, rank // split.tp)
    holds = [f"experts {name_indices(local)}" if local else "no experts"] * (split.ep > 1)
    holds += [f"slice {rank % split.tp} of I"] * (split.tp > 1)
    return f"Rank {rank} of {split.world}" + f" ({'; '.join(holds)})" * bool(holds)


def _experts_of(whole: Problem, split: Split, rank: int) -> Problem:
    return whole if split.ep == 1 else expert_shard(whole, split.local_experts(whole.experts, rank // split.tp))
