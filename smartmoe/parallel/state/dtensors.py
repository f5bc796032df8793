"""Under FSDP2, show a rank's sharded stack as its part of one DTensor of all the experts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from smartmoe.parallel import rows
from smartmoe.parallel.experts import spread_parameters
from smartmoe.parallel.groups import gathered
from smartmoe.parallel.polling import roll_call
from smartmoe.parallel.state.share import LayerShare, share_of
from smartmoe.parallel.state.whole import own_rows
from smartmoe.sharded import is_sharded, local, sharded_like

_COPIES = WeakIdKeyDictionary()  # for each DTensor that had to be a copy: its layer's share, and the original


def joint_mesh(group: dist.ProcessGroup, replicas: DeviceMesh) -> DeviceMesh | None:
    """The expert group by the experts' replicas, if the ranks form such a grid. All ranks of `group` call it."""
    meshes, places = zip(*gathered((replicas.mesh.tolist(), (replicas.shape, replicas.get_coordinate())), group))
    if any(place != places[0] for place in places):
        return None
    names = "expert", *(f"replica{dim}" for dim in range(replicas.ndim))
    groups, grid = [group, *replicas.get_all_groups()], torch.tensor(meshes, device="cpu")
    return DeviceMesh.from_group(groups, replicas.device_type, grid, mesh_dim_names=names)


def lies_in_chunks(share: LayerShare) -> bool:
    """Whether each rank holds the experts that a DTensor would give it."""
    placement = share.placement()
    chunk = -(-placement.num_experts // placement.world_size)
    starts = [min(rank * chunk, placement.num_experts) for rank in range(placement.world_size)]
    return placement.is_contiguous and placement.starts.tolist() == starts


@torch.no_grad()
def as_whole(share: LayerShare, stack: Any) -> Tensor:
    """It shares the stack's memory if the experts lie in chunks. Otherwise all ranks take part in making a copy."""
    assert share.mesh is not None
    placement, mesh = share.placement(), share.mesh
    shape = torch.Size((placement.num_experts, *stack.shape[1:]))
    if lies_in_chunks(share):
        placements, stride = (dist.tensor.Shard(0), *stack.placements), torch.empty(shape, device="meta").stride()
        whole = stack.from_local(local(stack), mesh, placements, shape=shape, stride=stride)
        return whole if whole.device == stack.device else whole.to(stack.device)
    group = mesh.get_group(0)
    roll_call("state_dict", "Under FSDP2, experts that have moved or are shared unevenly need all ranks for it.", group)
    original, stack = stack, sharded_like(stack, rows.dequantised(local(stack)))
    mine = stack.full_tensor()
    padded = torch.cat([mine, mine.new_zeros(placement.sizes.max() - len(mine), *shape[1:])])
    dist.all_gather(parts := [torch.empty_like(padded) for _ in placement.sizes], padded, group)
    whole = mine.new_empty(shape)
    whole[placement.order.tolist()] = torch.cat([part[:size] for part, size in zip(parts, placement.sizes)])
    _COPIES[copy := _spread(share, whole, stack)] = share, original
    return copy


@torch.no_grad()
def load_through_copies(load: Callable[..., None], state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Takes the place of `torch.distributed.checkpoint.load`, which programs expect to fill the model itself."""
    copies = [value for value in tree_leaves(state_dict) if isinstance(value, Tensor) and value in _COPIES]
    load(state_dict, *args, **kwargs)
    for copy in copies:
        share, stack = _COPIES[copy]
        local(stack).copy_(local(as_share(share, copy, stack)))


def _spread(share: LayerShare, whole: Tensor, stack: Any) -> Tensor:
    placements = dist.tensor.Shard(0), *stack.placements
    return dist.tensor.distribute_tensor(whole, share.mesh, placements, src_data_rank=None)


@torch.no_grad()
def as_share(share: LayerShare, whole: Any, like: Any) -> Tensor:
    """This rank's rows of a whole stack, sharded as the parameter `like` is. Either may be a DTensor or not."""
    if not is_sharded(whole):
        return placed_like(like, own_rows(whole, share.ids()))
    alike = is_sharded(like) and whole.device_mesh == share.mesh and whole.shape[1:] == like.shape[1:]
    if alike and lies_in_chunks(share) and whole.placements == (dist.tensor.Shard(0), *like.placements):
        return sharded_like(like, local(whole))
    return placed_like(like, own_rows(whole.full_tensor(), share.ids()))


def placed_like(like: Any, value: Any) -> Any:
    """A plain tensor of the shape of the parameter `like`, sharded as that is. Anything else stays as it is."""
    if not is_sharded(like) or is_sharded(value) or getattr(value, "shape", None) != like.shape:
        return value
    return dist.tensor.distribute_tensor(rows.dequantised(value), like.device_mesh, like.placements, src_data_rank=None)


def distribute_tensors(original: Callable[..., None], state: dict[str, Any], keys: list[str], *args: Any) -> None:
    """Takes the place of torch's function that cuts a full tensor, which `state` pairs with its parameter."""
    layer_of = spread_parameters()
    for key in keys:
        if isinstance(pair := state.get(key), tuple) and pair[0] in layer_of and pair[0].shape != pair[1].shape:
            share = share_of(layer_of[pair[0]])
            state[key] = _spread(share, pair[1], pair[0]) if share.mesh else pair[1]
    original(state, keys, *args)
