"""The patches fit the installed libraries, leave other models alone, and refuse a tool that has changed."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from small_model import Model, assert_same_weights, backward, batch, expert_group, share, wrap
from torch import nn
from torch.nn.utils import clip_grad, clip_grad_norm_

import smartmoe


def trained_dense_layer():
    dense = nn.Linear(4, 4)
    dense(torch.ones(4)).sum().backward()
    return dense


def compiled_clipping():
    graphs = []

    def count(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def compiled(**options):
        torch.compiler.reset()
        return torch.compile(lambda parameters: clip_grad_norm_(parameters, 1e9), backend=count, **options)

    dense = trained_dense_layer()
    before = compiled(fullgraph=True)(list(dense.parameters()))
    spread, alike = Model(expert_group()).blocks[0].moe, Model(experts=2).blocks[0].moe  # of the same shapes
    for layer in spread, alike:
        layer(batch(dist.get_rank()), torch.arange(24)[:, None] % 2, torch.ones(24, 1)).sum().backward()
    assert compiled(fullgraph=True)(list(dense.parameters())) == before
    assert graphs[0] == graphs[1]
    clip = compiled()
    for layer in alike, spread:
        torch.testing.assert_close(clip(list(layer.parameters())), smartmoe.clip_grad_norm_(layer, 1e9))


def test_other_models_clipping_compiles_to_the_same_graph_which_experts_do_not_reuse():
    on_ranks(2, compiled_clipping, fresh=True)


def changed_torch(folder):
    """As a later torch might be: the functions that smartmoe wraps are renamed, rewritten or given other parameters."""
    scaler_class, planner = torch.amp.GradScaler, dcp.DefaultSavePlanner
    unscale, plan = scaler_class._unscale_grads_, planner.create_global_plan
    clip_grad._get_total_norm = lambda tensors, *_: torch.stack([tensor.norm() for tensor in tensors]).norm()
    scaler_class._unscale_grads_ = lambda self, *args: unscale(self, *args)
    planner.create_global_plan = lambda self, plans: plan(self, plans)

    model = wrap(Model(expert_group(), dtype=torch.float32), "ddp")
    dense, scaler = trained_dense_layer(), torch.amp.GradScaler("cpu")
    scaler.scale(model(share(batch(0, torch.float32))).sum()).backward()
    tools = {
        "clip_grad_norm_": lambda module: clip_grad_norm_(module.parameters(), 1),
        "GradScaler.unscale_": lambda module: scaler.unscale_(torch.optim.SGD(module.parameters(), 1)),
        "checkpoint.save": smartmoe.local_state_dicts()(
            lambda module: dcp.save(module.state_dict(), checkpoint_id=folder)
        ),
    }
    for name, use in tools.items():
        with pytest.raises(RuntimeError, match=f"{name} cannot be used with experts on several ranks"):
            use(model)
        use(dense)
        scaler.update() if "GradScaler" in name else None
    assert smartmoe.clip_grad_norm_(model, 1) > 0

    def without_ignore_list(self, module):
        nn.Module.__init__(self)
        self.wrapped = module

    fresh = Model(expert_group())
    with patch.object(nn.parallel.DistributedDataParallel, "__init__", without_ignore_list):
        with pytest.raises(RuntimeError, match="DistributedDataParallel cannot be used"):
            wrap(fresh, "ddp")
        wrap(dense, "ddp")
    assert_same_weights(fresh, Model())

    dist.fsdp.fully_shard(fresh)
    for module in fresh.modules():
        del module._is_fsdp_managed_module
    with pytest.raises(RuntimeError, match="this version of fully_shard"):
        backward(fresh, share(batch(0)))


def test_a_tool_that_has_changed_is_refused_by_name_and_only_for_spread_experts(tmp_path):
    on_ranks(2, changed_torch, tmp_path, fresh=True)
