"""Keep `state_dict` and the tools that store it from mixing up the ranks' experts."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from smartmoe.parallel.experts import live_spread_layers
from smartmoe.routed import RoutedExperts


def mark_share(layer: RoutedExperts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """The mark goes beside the keys, where torch keeps each module's version."""
    if layer.experts is not None and layer.group is not None:
        metadata["expert_rank"] = [layer.rank, layer.world_size]


def check_share(layer: RoutedExperts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Programs written for dense models save on rank 0, and load that on every rank."""
    rank, ranks = metadata.get("expert_rank", (0, 0))
    if ranks == layer.world_size and rank != layer.rank and any(key.startswith(f"{prefix}experts.") for key in state):
        raise ValueError(
            f"this state_dict has rank {rank}'s {prefix}experts, which would replace rank {layer.rank}'s. Save one "
            "file for each rank, or use smartmoe.save_checkpoint. To copy them on purpose, load dict(state_dict)."
        )


def refuse_lost_experts(create_global_plan: Callable[..., Any], planner: Any, all_plans: list[Any]) -> Any:
    """Runs on the coordinator of `torch.distributed.checkpoint.save`, whose errors torch raises on all ranks.

    Entries are recognised by name and shape, which outlast the copies that `async_save` and `get_state_dict` make.
    """
    layers = live_spread_layers()
    experts = {(f".experts.{name}.", p.shape) for layer in layers for name, p in layer.experts.named_parameters()}
    items = (item for plan in all_plans for item in plan.items if item.tensor_data)
    for (index, size), holders in Counter((item.index, item.tensor_data.size) for item in items).items():
        key = f".{index.fqn}."
        if holders > 1 and ".experts." in key and any(shape == size and name in key for name, shape in experts):
            raise ValueError(
                f"the ranks hold different experts under the key {index.fqn!r}, and torch.distributed.checkpoint would "
                "keep only one rank's. Use smartmoe.save_checkpoint(path, model, optimizer)."
            )
    return create_global_plan(planner, all_plans)
