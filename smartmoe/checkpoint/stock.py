"""Refuse a `torch.distributed.checkpoint.save` that would lose experts.

Every rank numbers its experts from 0, and of entries with one key torch keeps a single rank's. Entries are recognised
by name and shape, which outlast the copies that `async_save` and `get_state_dict` make.
"""

from collections import Counter
from functools import cache

from torch.distributed.checkpoint import SavePlan, default_planner

from smartmoe.parallel import guard


@cache
def guard_torchs_save() -> None:
    keep_one = default_planner.dedup_save_plans

    def checked(plans: list[SavePlan], *args: bool, **kwargs: bool) -> list[SavePlan]:
        _refuse_lost_experts(plans)  # on the coordinator, whose errors torch raises on all ranks
        return keep_one(plans, *args, **kwargs)

    default_planner.dedup_save_plans = checked  # type: ignore[assignment]


def _refuse_lost_experts(plans: list[SavePlan]) -> None:
    experts = {(f".experts.{name}.", p.shape) for layer in guard.SPREAD for name, p in layer.experts.named_parameters()}
    stored = Counter((item.index, item.tensor_data.size) for plan in plans for item in plan.items if item.tensor_data)
    for (index, size), holders in stored.items():
        key = f".{index.fqn}."
        if holders > 1 and ".experts." in key and any(shape == size and name in key for name, shape in experts):
            raise ValueError(
                f"the ranks hold different experts under the key {index.fqn!r}, and torch.distributed.checkpoint would "
                "keep only one rank's. Use smartmoe.save_checkpoint(path, model, optimizer)."
            )
