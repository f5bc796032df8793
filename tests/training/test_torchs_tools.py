"""torch's own tools, used as for a dense model, give the one-process result or an error."""

import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from small_model import (
    WRAPPERS,
    Model,
    assert_same_gradients,
    assert_same_weights,
    backward,
    batch,
    expert_group,
    reduce,
    share,
    train,
    whole,
    wrap,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import smartmoe
from smartmoe.sharded import local


def clipping_and_loss_scaling(replicas, kind):
    group = expert_group(replicas)
    for wrapper in WRAPPERS:
        bare, reference = Model(group, kind, dtype=torch.float32), Model(None, kind, dtype=torch.float32)
        model, scaler, x = wrap(bare, wrapper), torch.amp.GradScaler("cpu", 1024), batch(0, torch.float32)
        ours, theirs = (torch.optim.SGD(each.parameters(), 10) for each in (model, reference))
        for overflows in True, False:
            scaler.scale(model(share(x)).square().mean()).backward(), reduce(model)
            spoilt = (1,) if wrapper == "fsdp" else (1, 3)  # one shard, or each replica
            if overflows and dist.get_rank() in spoilt:
                local(next(bare.blocks[0].moe.parameters()).grad).fill_(math.inf)
            scaler.unscale_(ours)
            norm = clip_grad_norm_(model.parameters(), 0.01)
            if not overflows:
                backward(reference, x)
                torch.testing.assert_close(norm, clip_grad_norm_(reference.parameters(), 0.01))
                assert_same_gradients(model, reference, rtol=1e-3, atol=1e-8), theirs.step()
            scaler.step(ours), scaler.update(), ours.zero_grad()
            assert scaler.get_scale() == 512
            assert_same_weights(model, reference)


@pytest.mark.parametrize(("ranks", "replicas", "kind"), [(2, 1, "modules"), (4, 2, "stacked")])
def test_clipping_and_loss_scaling_equal_one_process(ranks, replicas, kind):
    on_ranks(ranks, clipping_and_loss_scaling, replicas, kind)


def compiled_step():
    def clip(model):
        return clip_grad_norm_(model.parameters(), 0.1), smartmoe.clip_grad_norm_(model, 0.01)

    model, reference = wrap(Model(expert_group()), "ddp"), Model()
    backward(model, share(batch(0))), backward(reference, batch(0))
    torch.testing.assert_close(torch.compile(clip, backend="eager")(model), clip(reference))
    assert_same_gradients(model, reference)


def test_clipping_inside_a_compiled_step():
    on_ranks(2, compiled_step)


def calls_of_one_rank():
    model, lopsided = Model(expert_group(), "modules"), Model(expert_group(), "modules", experts=1)
    backward(model, share(batch(0)))
    lopsided.blocks[0].moe(batch(0), torch.zeros(24, 1, dtype=torch.int64), torch.ones(24, 1)).sum().backward()
    if dist.get_rank() == 0:
        for part in model.after, model.blocks[0].moe.experts[0]:
            alone = torch.cat([p.grad.flatten() for p in part.parameters()]).norm()
            torch.testing.assert_close(clip_grad_norm_(part.parameters(), 1), alone)
        with pytest.raises(ValueError, match=r"hold no expert.*smartmoe\.clip_grad_norm_"):
            clip_grad_norm_([*lopsided.parameters(), *model.after.parameters()], 1)


def test_clipping_only_dense_weights_or_only_experts_waits_for_no_rank():
    on_ranks(2, calls_of_one_rank)


def experts_apart_from_the_dense_weights():
    for wrapper, kind in zip(WRAPPERS * 2, ["stacked"] * 3 + ["modules"] * 3):
        bare, reference = Model(expert_group(2), kind), Model(None, kind)
        model = wrap(bare, wrapper)
        backward(model, share(batch(0))), reduce(model), backward(reference, batch(0))
        for layers, limit in (slice(None), 0.01), (slice(1), 0.001):
            ours, theirs = ([p for b in each.blocks[layers] for p in b.moe.parameters()] for each in (bare, reference))
            if dist.get_rank() == 0:
                alone = torch.cat([local(p.grad).flatten() for p in ours]).norm()
                if wrapper != "fsdp" or layers.stop:  # all of one mesh's gradients count as a whole model's
                    torch.testing.assert_close(clip_grad_norm_(ours, math.inf), alone)
            torch.testing.assert_close(clip_grad_norm_(ours, limit), clip_grad_norm_(theirs, limit))
        torch.testing.assert_close(
            *(smartmoe.clip_grad_norm_(each.blocks[1].moe.experts, 0.002) for each in (bare, reference))
        )
        for each in (bare, reference) if kind == "modules" else ():
            for expert in each.blocks[1].moe.experts:
                clip_grad_norm_(expert.parameters(), 1e-4)
        assert_same_gradients(model, reference, atol=1e-12, rtol=1e-7)


def test_experts_alone_are_measured_by_one_rank_and_clipped_as_in_one_process():
    on_ranks(4, experts_apart_from_the_dense_weights)


class OneExpert(Model):
    def forward(self, x):
        return super().forward(x, torch.zeros(len(x), 1, dtype=torch.int64))


def a_rank_without_experts():
    for kind in "stacked", "modules":
        bare = OneExpert(expert_group(), kind, experts=1, dtype=torch.float32)
        model, scaler = wrap(bare, "grouped"), torch.amp.GradScaler("cpu", 1024)
        scaler.scale(model(share(batch(0, torch.float32))).sum()).backward(), reduce(model)
        for part in model, bare.blocks[0], bare.blocks[0].moe:
            with pytest.raises(ValueError, match=r"hold no expert.*smartmoe\.clip_grad_norm_"):
                clip_grad_norm_(part.parameters(), 1)
        with pytest.raises(ValueError, match="hold no expert"):
            get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        alone = torch.cat([p.grad.flatten() for p in bare.after.parameters()]).norm()
        torch.testing.assert_close(clip_grad_norm_(bare.after.parameters(), math.inf), alone)
        if dist.get_rank() == 0:
            next(bare.blocks[0].moe.parameters()).grad.fill_(math.inf)
        scaler.step(torch.optim.SGD(model.parameters(), 1)), scaler.update()
        assert scaler.get_scale() == 512
        assert_same_weights(model, OneExpert(None, kind, experts=1, dtype=torch.float32))


def test_a_rank_without_experts_skips_steps_and_refuses_torchs_clipping_with_the_others():
    on_ranks(2, a_rank_without_experts, fresh=True)


def clip_by_mesh(parameters, limit):
    """As accelerate and transformers' Trainer do."""
    by_mesh = {}
    for p in (p for p in parameters if p.grad is not None):
        by_mesh.setdefault(getattr(p.grad, "device_mesh", None), []).append(p)
    norm = torch.stack([whole(get_total_norm([p.grad for p in alike])) for alike in by_mesh.values()]).norm()
    for alike in by_mesh.values():
        clip_grads_with_norm_(alike, limit, norm)
    return norm


def clip_detached(parameters, limit):
    parameters = [p for p in parameters if p.grad is not None]
    norm = get_total_norm([p.grad.detach() for p in parameters], math.inf)
    clip_grads_with_norm_(parameters, limit, norm)
    return norm


def every_route():
    group = expert_group(2)
    for wrapper, only_experts in ("grouped", False), ("grouped", True), ("ddp", False), ("fsdp", False), ("fsdp", True):
        bare, reference = Model(group), Model()
        for name, p in (*bare.named_parameters(), *reference.named_parameters()):
            p.requires_grad_(".experts." in name or not only_experts)
        model = wrap(bare, wrapper)
        backward(model, share(batch(0))), reduce(model), backward(reference, batch(0))
        for route, limit in (clip_by_mesh, 0.02), (clip_grad_norm_, 0.01), (clip_detached, 1e-4):
            torch.testing.assert_close(route(model.parameters(), limit), route(reference.parameters(), limit))
            assert_same_gradients(model, reference, atol=1e-12, rtol=1e-7)


def test_every_route_through_torchs_clipping_gives_the_whole_norm():
    on_ranks(4, every_route)


def parts_of_a_model():
    for wrapper in None, *WRAPPERS:
        bare, reference = Model(expert_group()), Model()
        model = wrap(bare, wrapper) if wrapper else bare
        backward(model, share(batch(0))), reduce(model), backward(reference, batch(0))
        for part in (bare.blocks[0], bare.blocks[1].moe) if dist.get_rank() == 0 else ():
            alone = torch.cat([local(p.grad).flatten() for p in part.parameters()]).norm()
            torch.testing.assert_close(get_total_norm([p.grad for p in part.parameters()]), alone)
            torch.testing.assert_close(clip_grad_norm_(part.parameters(), 1e9), alone)
        if wrapper:
            ours, theirs = (clip_grad_norm_(each.blocks[0].parameters(), 0.001) for each in (bare, reference))
            torch.testing.assert_close(ours, theirs)
            assert_same_gradients(model, reference)


def test_a_part_of_a_model_is_measured_by_one_rank_and_clipped_by_all():
    on_ranks(2, parts_of_a_model)


def uneven_batches():
    model = wrap(Model(expert_group()), "ddp")
    with pytest.raises(ValueError, match="same number of batches"):
        model.join()
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        for step in range(1 + dist.get_rank()):
            backward(model, share(batch(step)))
    dense = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with dense.join():
        for _ in range(1 + dist.get_rank()):
            dense(torch.ones(2)).sum().backward()


def test_join_is_refused_unless_it_stops_all_ranks():
    on_ranks(2, uneven_batches)


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, reference = wrap(Model(expert_group()), "ddp"), Model()
    with pytest.raises(ValueError, match=r"ranks \[0, 1\] hold different experts"):
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1), [0])
    assert_same_weights(model, reference)

    dense = [p for name, p in model.named_parameters() if ".experts." not in name]
    experts = [p for name, p in model.named_parameters() if ".experts." in name]
    ZeroRedundancyOptimizer(dense, torch.optim.SGD, lr=1).step(), torch.optim.SGD(experts, 1).step()
    train(reference, torch.optim.SGD(reference.parameters(), 1), [0], part=lambda tokens: tokens)
    assert_same_weights(model, reference)


def test_zero_redundancy_optimizer_takes_dense_weights_only():
    on_ranks(2, zero_redundancy)


def lossy_saves(folder):
    for wrapper, kind in zip(WRAPPERS, ("modules", "fused", "stacked")):
        model = wrap(Model(expert_group(), kind), wrapper)
        with smartmoe.local_state_dicts():
            weights, moments = get_state_dict(model, optimizer := torch.optim.Adam(model.parameters()))
            states = model.state_dict(), {"model": weights}, {"optimizer": moments}, optimizer.state_dict()
        for state in states:
            with pytest.raises(dcp.CheckpointException, match=r"Use smartmoe\.save_checkpoint"):
                dcp.save(state, checkpoint_id=folder / "lost")
    with pytest.raises(dcp.CheckpointException, match=r"Use smartmoe\.save_checkpoint"):
        dcp.async_save(Model(expert_group()).state_dict(), checkpoint_id=folder / "lost").result()
    assert not (folder / "lost" / ".metadata").exists()
    dcp.save({f"rank{dist.get_rank()}": Model(expert_group()).state_dict()}, checkpoint_id=folder / "by rank")
    dcp.save(Model().state_dict(), checkpoint_id=folder / "whole")


def test_a_save_that_would_keep_one_ranks_experts_is_refused(tmp_path):
    on_ranks(2, lossy_saves, tmp_path)


def one_file_for_all():
    model, file = Model(expert_group()), io.BytesIO()
    torch.save(model.state_dict(), file)
    dist.broadcast_object_list(saved := [file.getvalue()])
    state = torch.load(io.BytesIO(saved[0]))
    if dist.get_rank() == 0:
        model.load_state_dict(state)
    else:
        with pytest.raises(ValueError, match="blocks.0.moe.experts holds only the experts of rank 0 .* rank 1 of 2"):
            model.load_state_dict(state)
    assert_same_weights(model, Model())
    model.load_state_dict({key: value for key, value in state.items() if not key.endswith(".rank")})


def test_rank_0s_state_dict_does_not_replace_other_ranks_experts():
    on_ranks(2, one_file_for_all)
