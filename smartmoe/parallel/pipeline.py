"""Fit MoE layers into the stages of `torch.distributed.pipelining`.

Each stage has other layers, so nothing that a layer or its gate does may involve the ranks of another stage.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch.distributed as dist
from torch import nn

from smartmoe.dispatch.history import History
from smartmoe.gates import BaseGate, TopKGate
from smartmoe.gates.losses import Losses
from smartmoe.gates.top_k_gate import BatchGate
from smartmoe.groups import GroupRef
from smartmoe.parallel.groups import DATA_PARALLEL, ranks_of
from smartmoe.routed import routed_layers

_HAS_PIPELINE = "smartmoe/pipeline"


def job_has_pipeline() -> bool:
    """Whether any rank has built a stage. It waits for no other rank."""
    return dist.is_initialized() and _job_store().check([_HAS_PIPELINE])


def _job_store() -> dist.Store:
    return dist.distributed_c10d._get_default_group().get_group_store()


def new_stage(original: Callable[..., None], stage: Any, *args: Any, **kwargs: Any) -> None:
    """A stage's constructor. It does not communicate, since the ranks may build different numbers of stages."""
    original(stage, *args, **kwargs)
    pipeline = ranks_of(stage.group)
    if len(pipeline) > 1:
        _job_store().set(_HAS_PIPELINE, "")
        _confine_to_stage(stage.submod, pipeline)


def _confine_to_stage(model: nn.Module, pipeline: list[int]) -> None:
    def require_one_stage(group: dist.ProcessGroup | None, whose: str, advice: str) -> None:
        if group is not None and len(mixed := set(ranks_of(group)) & set(pipeline)) > 1:
            raise ValueError(f"{whose} include ranks {sorted(mixed)}, which are different pipeline stages: {advice}")

    layers = dict(routed_layers(model))
    for name, layer in layers.items():
        require_one_stage(layer.group, f"the ranks of the MoE layer {name!r}", "give it the ranks of its own stage")
        for replicas in DATA_PARALLEL.get(layer, ()):
            advice = "build the model anew, and give shard_experts or the wrapper the ranks of one stage"
            require_one_stage(replicas(), f"the replicas of the MoE layer {name!r}", advice)
    for name, gate in model.named_modules():
        if isinstance(gate, BatchGate):
            require_one_stage(gate._batch.group, f"the ranks of {name}'s balance_group", "leave out the other stages")
            if gate._batch.group is None:  # all ranks, which here means all that have this gate
                group = _stage_group(pipeline, [layer.group for layer in layers.values()])
                gate._batch, gate._pending = GroupRef(group), None


def _stage_group(pipeline: list[int], preferred: list[dist.ProcessGroup | None]) -> dist.ProcessGroup:
    """An existing group of all the ranks that run this stage. NCCL may need every stage's help to make a new one."""
    step = min(abs(first - second) for first, second in pairwise(pipeline))  # as a device mesh lays its ranks out
    stage_of = [rank // step % len(pipeline) for rank in range(dist.get_world_size())]
    ranks = [rank for rank, stage in enumerate(stage_of) if stage == stage_of[dist.get_rank()]]
    if len(ranks) * len(pipeline) == len(stage_of) and len({stage_of[rank] for rank in pipeline}) == len(pipeline):
        for group in filter(None, [*preferred, *_my_groups()]):
            if sorted(ranks_of(group)) == ranks:
                return group
        if len(ranks) == 1:
            return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
    raise ValueError("in a pipeline, a gate balances the tokens of its stage: pass those ranks as its balance_group")


def _my_groups() -> list[dist.ProcessGroup]:
    """In the order of their making. torch has no public list."""
    return [group for group in dist.distributed_c10d._world.pg_map if isinstance(group, dist.ProcessGroup)]


def infer_shapes(original: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
    """A stage learns its shapes by running on made-up tokens, which must not count as any expert's load."""
    blanks: list[tuple[Any, str, Any]] = []
    for _, layer in routed_layers(stage.submod):
        blanks.append((layer, "history", History(layer.placement.num_experts)))
        blanks += [(layer, "padding_load", None)] if hasattr(layer, "padding_load") else []
    for gate in stage.submod.modules():
        blanks += [(gate, "_losses", Losses())] if isinstance(gate, BaseGate) else []
        blanks += [(gate, "bias_rate", 0)] if isinstance(gate, TopKGate) else []
    real = [(owner, name, getattr(owner, name)) for owner, name, _ in blanks]
    try:
        for attribute in blanks:
            setattr(*attribute)
        return original(stage, *args, **kwargs)
    finally:
        for attribute in real:
            setattr(*attribute)
