"""A pipeline stage makes groups without the other stages."""

from unittest import mock

import torch
import torch.distributed as dist
from ranks import on_ranks

from smartmoe.parallel import groups


def split_one_stage():
    stage = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return
    total = torch.ones(1)
    dist.all_reduce(total, group=groups.duplicate(stage))
    assert total == 2
    with (
        mock.patch.object(dist.ProcessGroup, "bound_device_id", torch.device("cuda", 0)),
        mock.patch.object(groups, "backend_of", return_value="nccl"),
        mock.patch.object(dist, "new_group", side_effect=AssertionError("NCCL would wait for rank 0")),
        mock.patch.object(dist, "split_group", return_value=stage) as split_group,
    ):
        groups._split(stage, ["first", "second"])
    assert split_group.call_args.args[:2] == (stage, [[0], [1]])


def test_a_stage_splits_its_own_communicator():
    on_ranks(3, split_one_stage)
