"""Under every wrapper, `interleave` gives the gradients of the plain loop."""

import copy
import math
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from small_model import (
    WIDTH,
    WRAPPERS,
    Block,
    Model,
    assert_same_gradients,
    backward,
    batch,
    expert_group,
    reduce,
    share,
    whole,
    wrap,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state
from torch.nn.parallel import DistributedDataParallel

import smartmoe
from smartmoe.dispatch.micro_batch import current
from smartmoe.parallel import patches
from smartmoe.parallel.reducer import Reducer
from smartmoe.planner.order import IN_FLIGHT
from smartmoe.transport.interface import TransportError

COUNT = 3  # micro-batches: a first, a middle and a last


def plain(micro_step, items, _model=None):
    return [micro_step(item) for item in items]


def without_model(micro_step, items, _model):
    return smartmoe.interleave(micro_step, items)


LOOPS = smartmoe.interleave, without_model, plain, smartmoe.interleave


def train_on(model, _index, x):
    return backward(model, x)


def run(loop, model, micro_step=train_on, step=0, count=COUNT, part=share, dtype=torch.float64):
    def on_item(index):
        return micro_step(model, index, part(batch(10 * step + index, dtype)).requires_grad_(step % 2 == 0))

    return loop(on_item, range(count), model)


def follow(model, reference, micro_step=train_on, loops=LOOPS, count=COUNT):
    """One optimizer step with each of the loops, against one process that runs the plain loop on whole batches."""
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (model, reference)]
    for step, loop in enumerate(loops):
        run(loop, model, micro_step, step, count)
        reduce(model)
        run(plain, reference, micro_step, step, count, part=lambda x: x)
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def deep(group=None, blocks=3, kind="stacked", reentrant=None, dtype=torch.float64):
    model = Model(group, kind, dtype=dtype)
    for seed in range(2, blocks):
        torch.manual_seed(seed)
        model.blocks.append(Block(group, kind, 4).to(dtype))
    model.reentrant = reentrant
    if reentrant:  # such a checkpoint needs an input with a gradient
        model.register_forward_pre_hook(lambda _, args: (args[0].requires_grad_(), *args[1:]))
    return model


@contextmanager
def counting(owner, name, counts):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        counts[name] += 1
        return original(*args, **kwargs)

    with patch.object(owner, name, counted):
        yield


@contextmanager
def collectives():
    counts = Counter()
    with (
        counting(_fsdp_param_group, "foreach_all_gather", counts),
        counting(_fsdp_param_group, "foreach_all_gather_copy_out", counts),
        counting(_fsdp_param_group, "foreach_reduce", counts),
        counting(Reducer, "finish", counts),
    ):
        yield counts


@contextmanager
def no_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    elif hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        yield


def checkpointing(wrapper, replicas):
    group = expert_group(replicas)
    for reentrant, kind in (None, "fused"), (False, "stacked"), (True, "modules"):
        model, reference = wrap(deep(group, 2, kind, reentrant), wrapper), deep(None, 2, kind, reentrant)
        follow(model, reference, loops=LOOPS if reentrant is None else LOOPS[:2])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_steps_with_replicas_and_both_kinds_of_checkpointing(wrapper):
    on_ranks(4, checkpointing, wrapper, 2)


def two_forwards(model, _index, x):
    (model(x).square().mean() + model(2 * x).mean()).backward()


def two_backwards(model, _index, x):
    backward(model, x)
    backward(model, 2 * x)


def with_a_teacher(model, _index, x):
    with torch.no_grad():
        target = model(2 * x)
    (model(x) - target).square().mean().backward()


def last_does_nothing(model, index, x):
    if index < COUNT - 1:
        backward(model, x)


def last_only_evaluates(model, index, x):
    backward(model, x) if index < COUNT - 1 else torch.no_grad()(model)(x)


def last_is_short(model, index, x):
    """Its backward ends before that of the one in front."""
    (train_on if index == COUNT - 1 else two_forwards)(model, index, x)


def syncs_by_itself(model, index, x):
    with no_sync(model) if index < COUNT - 1 else nullcontext():
        backward(model, x)


def micro_steps(wrapper):
    options = {"reshard_after_forward": True} if wrapper == "fsdp" else {}
    model, reference = wrap(deep(expert_group(), 2, reentrant=False), wrapper, **options), Model()
    for micro_step in (
        *(last_does_nothing, last_only_evaluates, last_is_short),
        *(two_forwards, two_backwards, with_a_teacher, syncs_by_itself),
    ):
        follow(model, reference, micro_step, LOOPS[: 1 + (wrapper == "fsdp")])  # only FSDP2 minds whether it is given


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_micro_steps_of_any_form(wrapper):
    on_ranks(2, micro_steps, wrapper)


def late_backward(wrapper):
    model, reference = wrap(Model(expert_group(2)), wrapper), Model()

    def leaves(indices, model, index, x):
        """The loss, if its backward is left to the caller."""
        if index in indices:
            return model(x).square().mean()
        if index < min(indices):
            backward(model, x)
        return 0

    for indices in (0, 1, 2), (0, 1), (2,), (1,):
        sum(run(smartmoe.interleave, model, partial(leaves, indices))).backward()
        sum(run(plain, reference, partial(leaves, indices), part=lambda x: x)).backward()
        assert_same_gradients(model, reference)
        model.zero_grad()
        reference.zero_grad()
    follow(model, reference, last_does_nothing, LOOPS[:1])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_backward_may_be_left_until_after_interleave(wrapper):
    on_ranks(4, late_backward, wrapper)


def order_of_a_late_backward():
    model, order = smartmoe.FMoETransformerMLP(2, WIDTH, 16, world_size=2, gate=smartmoe.gates.TopKGate).double(), []

    def noted(tensor, name):
        tensor.register_hook(lambda _: order.append(name))
        return tensor

    def micro_step(model, index, x):
        for _ in range(500 * (index == dist.get_rank())):  # as a rank's own experts may make other numbers of nodes
            x = x + 0
        return noted(model(noted(x + 0, f"input {index}")).sum(), f"output {index}")

    def order_after(loop):
        order.clear()
        losses = run(loop, model, micro_step)
        (noted(smartmoe.balance_loss(model), "balance") + noted(sum(losses), "sum")).backward()
        return order.copy()

    assert order_after(smartmoe.interleave) == order_after(smartmoe.interleave) == order_after(plain)


def test_a_late_backward_takes_the_micro_batches_in_the_plain_loops_order():
    on_ranks(2, order_of_a_late_backward)


def reductions(wrapper):
    """How often the wrapper reduces, in multiples of what one plain backward does."""
    found = {}
    for name, group in ("local", None), ("spread", expert_group(2)):
        model, reference = wrap(Model(group), wrapper), Model()
        with collectives() as counts:
            if wrapper == "ddp":
                model.register_comm_hook(None, lambda _, bucket: counts.update("b") or allreduce_hook(None, bucket))

            def measure(loop, count=COUNT, model=model, reference=reference, counts=counts):
                counts.clear()
                run(loop, model, count=count)
                run(plain, reference, count=count, part=lambda x: x)
                return counts["foreach_reduce"] + counts["finish"] + counts["b"]

            once = measure(plain, 1)
            with no_sync(model):
                found[name] = [measure(smartmoe.interleave) / once, measure(without_model) / once]
            # Under FSDP2, a micro-batch may take along what the next has computed for the outermost unit.
            found[name] += [measure(smartmoe.interleave) / once, math.ceil(measure(without_model) / once)]
            assert_same_gradients(model, reference)
            assert measure(plain, 1) == once
    return found


@pytest.mark.parametrize(("wrapper", "without"), [("ddp", 1), ("fsdp", COUNT)])
def test_gradients_are_reduced_once_and_not_at_all_within_no_sync(wrapper, without):
    assert on_ranks(4, reductions, wrapper)[0] == {"spread": [0, 0, 1, without], "local": [0, 0, 1, COUNT]}


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


def failing(where, failed, model, index, x):
    blocks = getattr(model, "module", model).blocks

    def hook(_block, _inputs, output):
        if index == failed == current().index:
            fail() if where == "forward" else output.register_hook(fail)

    with blocks[0].register_forward_hook(hook):
        backward(model, x)


def failures(wrapper):
    model, reference = wrap(Model(expert_group(2)), wrapper), Model()
    for number, case in enumerate([("forward", 1), ("backward", 2), ("backward", 0), ("forward", 2)]):
        with pytest.raises(Failure):
            run(LOOPS[number // 3], model, partial(failing, *case))
        model.zero_grad()
        follow(model, reference, loops=[LOOPS[2 * (number % 2)]])
    follow(model, reference, loops=LOOPS[:2])


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_step_after_an_exception_is_right(wrapper):
    on_ranks(4, failures, wrapper)


def failure_on_one_rank():
    """Before the last backward nothing is lost. In it, the other rank has sent buckets that this one never will."""
    model, reference = wrap(Model(expert_group()), "ddp", bucket_cap_mb=1e-4), Model()

    def micro_step(failed, model, index, x):
        loss = model(x).square().mean()
        if (index, dist.get_rank()) == (failed, 0):
            raise Failure
        loss.backward()

    for failed in 1, COUNT - 1:
        follow(model, reference, loops=LOOPS[:2])
        with pytest.raises(RuntimeError if dist.get_rank() else Failure):
            run(smartmoe.interleave, model, partial(micro_step, failed))
        model.zero_grad()
    with pytest.raises(TransportError, match="between two collectives of DDP"):
        run(smartmoe.interleave, model)


def test_no_step_follows_a_failure_that_leaves_ddps_buckets_unpaired():
    on_ranks(2, failure_on_one_rank, fresh=True)


def stepping_inside():
    model, reference = wrap(Model(expert_group()), "ddp"), Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for in_flight in 1, 4:
        with pytest.raises(RuntimeError, match="an optimizer cannot step inside a micro_step"):
            loop = partial(smartmoe.interleave, in_flight=in_flight)
            run(loop, model, lambda model, _, x: (backward(model, x), optimizer.step()))
        model.zero_grad()
    follow(model, reference, loops=LOOPS[:1])


def test_an_optimizers_step_inside_a_micro_step_is_refused():
    on_ranks(2, stepping_inside)


def unequal_counts(wrapper):
    model = wrap(Model(expert_group(2)), wrapper)
    for more in (2, 3), (3,):
        with pytest.raises((ValueError, RuntimeError), match="disagree in interleave"):
            run(smartmoe.interleave, model, count=COUNT + (dist.get_rank() in more))
    follow(model, Model(), loops=LOOPS[:1])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_replicas_with_other_numbers_of_micro_batches_are_refused_on_all_ranks(wrapper):
    on_ranks(4, unequal_counts, wrapper)


def failed_plain_backward():
    model, reference = wrap(Model(expert_group(2)), "ddp"), Model()
    x = share(batch(0)).requires_grad_()
    x.register_hook(fail)
    with pytest.raises(Failure), model.no_sync():
        backward(model, x)
    model.zero_grad()
    follow(model, reference, loops=[plain], count=1)


def test_replicas_are_still_averaged_after_a_plain_backward_has_failed():
    on_ranks(4, failed_plain_backward)


def low_precision(wrapper):
    """Against the plain loop under the same wrapper, which rounds alike."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    cases = [(torch.float16, {}, False), (torch.bfloat16, {}, None)]
    for dtype, options, reentrant in cases + [(None, {"mp_policy": policy}, None)] * (wrapper == "fsdp"):
        results = []
        for loop in plain, smartmoe.interleave, without_model:
            model = wrap(deep(expert_group(), 2, reentrant=reentrant, dtype=torch.float32), wrapper, **options)
            optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0), torch.amp.GradScaler("cpu", 256.0)

            def micro_step(overflow, model, index, x, dtype=dtype, scaler=scaler):
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = model(x).float().square().mean()
                scaler.scale(loss * (torch.inf if overflow and index == 1 else 1)).backward()

            for overflow in dist.get_rank() == 0, False:
                optimizer.zero_grad()
                run(loop, model, partial(micro_step, overflow), dtype=torch.float32)
                reduce(model)
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 128
            results.append([whole(p.grad) for p in model.parameters()])
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_autocast_mixed_precision_and_loss_scaling(wrapper):
    on_ranks(2, low_precision, wrapper)


class Branching(nn.Module):
    """It has a buffer, a layer that only the first micro-batch uses, and one that none does."""

    def __init__(self, group=None):
        super().__init__()
        self.inner = Model(group)
        self.first, self.unused = nn.Linear(WIDTH, WIDTH).double(), nn.Linear(WIDTH, WIDTH).double()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x, index):
        return self.inner(self.first(x) if index == 0 else x) * self.scale.item()


def branch(model, index, x):
    backward(model, x, index)


def ddp_options():
    group = expert_group()
    for options in {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}, {"static_graph": True}:
        model, reference = wrap(deep(group, 2, reentrant=False), "ddp", **options), Model()
        follow(model, reference)
        with pytest.raises(Failure):
            run(smartmoe.interleave, model, partial(failing, "backward", 2))
        model.zero_grad()
        follow(model, reference)
    with pytest.raises(RuntimeError, match="static_graph=True"):
        run(smartmoe.interleave, model, last_does_nothing)

    model, reference = wrap(Branching(group), "ddp", find_unused_parameters=True), Branching()
    model.module.scale += dist.get_rank()  # the first forward copies rank 0's
    follow(model, reference, branch)
    follow(model, reference, lambda model, index, x: index < 2 and branch(model, index, x), LOOPS[:1])
    follow(model, reference, lambda model, _, x: branch(model, 1, x), LOOPS[:1])

    model, reference = copy.deepcopy(wrap(deep(group, reentrant=False), "ddp")), deep()
    for _ in range(2):
        follow(model, reference, loops=[without_model])
        model(share(batch(0)))  # this leaves DDP expecting a backward
    assert model.require_backward_grad_sync and DistributedDataParallel._active_ddp_module is None


def test_ddps_options():
    on_ranks(2, ddp_options)


def saved_buffers():
    model, reference = Model(expert_group()), Model()
    for each in model, reference:
        each.register_buffer("scale", torch.ones(WIDTH, dtype=torch.float64))
        each.blocks[0].register_forward_pre_hook(lambda _, args, each=each: (args[0] * each.scale, *args[1:]))
    model, counts = wrap(model, "ddp"), Counter()
    with counting(DistributedDataParallel, "_sync_buffers", counts):
        follow(model, reference, loops=LOOPS[:2])
    assert counts["_sync_buffers"] == 2


def test_ddp_broadcasts_its_buffers_once_in_a_step():
    on_ranks(2, saved_buffers)


def separate_wrappers():
    """A wrapper that has no experts also sees several micro-batches at once."""
    model, reference = deep(expert_group(), reentrant=False), deep()
    for each in model, reference:
        torch.manual_seed(0)
        each.front = nn.Linear(WIDTH, WIDTH).double()
    ends = [DistributedDataParallel(part) for part in (model.front, *model.blocks, model.after)]

    def micro_step(each, _index, x):
        backward(nn.Sequential(*(ends if each is model else (each.front, *each.blocks, each.after))), x)

    follow(model, reference, micro_step)


def test_several_ddp_wrappers():
    on_ranks(2, separate_wrappers)


def compiled():
    from torch._dynamo.testing import CompileCounterWithBackend

    for wrapper in "ddp", "fsdp":
        torch.compiler.reset()
        model, counter = Model(expert_group()), CompileCounterWithBackend("aot_eager")
        for block in model.blocks if wrapper == "fsdp" else ():
            block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
        wrapped = wrap(model, wrapper)
        call = torch.compile(wrapped, backend=counter) if wrapper == "ddp" else wrapped

        def micro_step(each, _index, x, wrapped=wrapped, call=call):
            backward(call if each is wrapped else each, x.requires_grad_())

        follow(wrapped, Model(), micro_step)
        assert counter.frame_count == 1


def test_compiled_models_compile_once():
    on_ranks(2, compiled)


def hybrid(reshard, group):
    model = smartmoe.shard_experts(deep(group), reshard_after_forward=bool(reshard))
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for unit in *model.blocks, model:
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
    return model


def fsdp_options():
    group = expert_group(2)
    model, reference = hybrid(False, group), deep()
    follow(model, reference, loops=LOOPS[:2])

    def defers(model, index, x):
        if model is not reference:
            model.set_requires_all_reduce(index == COUNT - 1)
            model.set_reshard_after_backward(index == COUNT - 1)
            model.set_is_last_backward(index == COUNT - 1)
        last_is_short(model, index, x)

    model.reentrant = False
    follow(model, reference, defers, LOOPS[:2])

    model = smartmoe.shard_experts(deep(group))
    for unit in *model.blocks, model:
        fully_shard(unit, reshard_after_forward=2)
    for block, following in zip(model.blocks, model.blocks[1:]):
        block.set_modules_to_forward_prefetch([following])
        following.set_modules_to_backward_prefetch([block.moe.experts, block])
    follow(model, deep(), loops=LOOPS[:2])


def test_hsdp_and_fsdps_options():
    on_ranks(4, fsdp_options)


def unusual_units():
    model = smartmoe.shard_experts(deep(expert_group(), reentrant=False))
    fully_shard([model.blocks[0], model.blocks[1]])
    follow(fully_shard(model), deep())

    def cancelling(model, index, x):
        """The middle one's gradient would vanish in a sum of 16 bits. Only the last one uses `first`."""
        if index < 3:
            (model(x.new_ones(4, WIDTH), 1).sum() * (1024, 1, -1024)[index]).backward()
        else:
            (model(x, 0).sum() / 1024).backward()

    results, policy = [], MixedPrecisionPolicy(torch.bfloat16)
    for loop in plain, partial(smartmoe.interleave, in_flight=1):
        model = smartmoe.shard_experts(Branching(expert_group()), mp_policy=policy)
        for unit in model.unused, model:
            fully_shard(unit, mp_policy=policy)
        run(loop, model, cancelling, count=4)
        results.append([whole(p.grad) for p in model.parameters()])
    torch.testing.assert_close(*results, rtol=0.02, atol=1e-3)


def test_units_of_several_modules_skipped_units_and_sums_in_mixed_precision():
    on_ranks(2, unusual_units)


def gathering(reshard, reentrant):
    """The most blocks that are gathered at once, and the number of all-gathers, for each loop."""
    model = wrap(deep(expert_group(), 10, reentrant=reentrant), "fsdp", reshard_after_forward=reshard)
    groups = [fully_shard.state(block)._fsdp_param_group for block in model.blocks]
    to_unsharded, found = _fsdp_param_group.FSDPParamGroup._to_unsharded, []

    def gathered():
        return sum(not group.is_sharded or group._all_gather_result is not None for group in groups)

    def watched(group):
        to_unsharded(group)
        seen.append(gathered())

    run(plain, model, count=1)  # prefetching starts with the second step
    for loop in plain, smartmoe.interleave if reshard else without_model:
        seen = []
        with collectives() as counts, patch.object(_fsdp_param_group.FSDPParamGroup, "_to_unsharded", watched):
            run(loop, model, count=4)
        assert gathered() == 0 and counts["foreach_all_gather"] == counts["foreach_all_gather_copy_out"]
        found.append((max(seen), counts["foreach_all_gather"]))
    return found


@pytest.mark.parametrize(("reshard", "reentrant"), [(True, False), (False, None)])
def test_only_the_blocks_in_flight_are_gathered_and_no_more_often(reshard, reentrant):
    (plain_blocks, plain_gathers), (blocks, gathers) = on_ranks(2, gathering, reshard, reentrant)[0]
    assert plain_blocks == (2 if reshard else 10)
    assert plain_blocks + reshard <= blocks <= IN_FLIGHT * plain_blocks
    assert gathers <= plain_gathers


def inference():
    model, reference = wrap(deep(expert_group()), "fsdp", reshard_after_forward=True), deep()
    with torch.no_grad():
        outputs = run(smartmoe.interleave, model, lambda model, _, x: model(x))
        torch.testing.assert_close(outputs, run(plain, reference, lambda model, _, x: model(x)))
    assert all(hasattr(parameter, "device_mesh") for parameter in model.parameters())
    follow(model, reference, loops=LOOPS[:1])


def test_inference_under_fsdp_leaves_the_model_sharded():
    on_ranks(2, inference)


def first_outlasts_the_last(model, index, x):
    if index:
        backward(model, x)
    for _ in range(0 if index else 4):
        torch.no_grad()(model)(x)


def uneven_holds():
    follow(wrap(Model(expert_group()), "fsdp"), Model(), first_outlasts_the_last, LOOPS[:2], count=2)
    # In a block's second recomputation, FSDP2 asks for the parameters only if they are not gathered already.
    model, pairs = wrap(deep(expert_group(), 2, reentrant=True), "fsdp"), partial(smartmoe.interleave, in_flight=2)
    follow(model, Model(), lambda *args: (train_on, two_forwards)[args[1] % 2](*args), [pairs], count=5)


def test_parameters_are_freed_when_the_last_to_need_them_has_done():
    on_ranks(2, uneven_holds)


def test_the_patches_fit_this_torch():
    assert patches._fits(patches.INTERLEAVED_DDP) and patches._fits(patches.INTERLEAVED_FSDP)


def changing_state():
    """The attributes of FSDP2's objects that change during a plain step, other than the first."""
    model = wrap(Model(expert_group()), "fsdp")
    run(plain, model, count=2)
    states = fully_shard.state(model)._state_ctx.all_states
    objects = [*states, *(state._fsdp_param_group for state in states), states[0]._state_ctx, states[0]._comm_ctx]
    assert isinstance(states[0], _fsdp_state.FSDPState)

    def snapshot():
        return {
            (id(each), f"{type(each).__name__}.{name}"): [*map(id, value if isinstance(value, list | set) else [value])]
            for each in objects
            for name, value in vars(each).items()
        }

    def compare(*_):
        changed.update(key[1] for key, value in snapshot().items() if before.get(key) != value)

    before, changed = snapshot(), set()
    for block in model.blocks:
        block.moe.register_forward_hook(lambda _, inputs, output: compare() or output.register_hook(compare) and None)
    run(plain, model, count=1)
    return changed


def test_every_attribute_that_changes_in_a_step_of_fsdp_is_accounted_for():
    own = {name.partition(":")[2] for name in patches.INTERLEAVED_FSDP.own}
    changed = on_ranks(2, changing_state)[0]
    assert "FSDPState._training_state" in changed
    # These describe parameters, gradients and collectives in flight, which the micro-batches have in common.
    assert {name.partition(".")[2] for name in changed - own} <= {
        *("_sharded_state", "_all_gather_result", "all_gather_state", "_post_reduce_event", "_all_reduce_state"),
        *("reduce_scatter_state", "reduce_scatter_states", "_last_post_reduce_events"),
        "_modules_to_run_forward",  # exchanged at each hand-over
    }


def changed_torch():
    group = _fsdp_param_group.FSDPParamGroup
    model, order = wrap(Model(expert_group()), "ddp"), []

    def micro_step(model, index, x):
        order.append(index)
        backward(model, x)
        order.append(index)

    patches._fits.cache_clear()
    with (
        patch.object(group, "reduce_grads", property(), create=True),
        pytest.warns(RuntimeWarning, match="one after another.*FSDPParamGroup.reduce_grads"),
    ):
        follow(model, Model(), micro_step, LOOPS[:1])
    patches._fits.cache_clear()
    assert order == [0, 0, 1, 1, 2, 2] * 2


def test_a_torch_that_has_changed_gets_the_plain_loop():
    on_ranks(2, changed_torch)
