"""Under each wrapper, `state_dict()` of the model and of its optimizer keeps that wrapper's contract."""

import copy
import gc
import io
import os
import pickle
import sys
import threading
import time
import warnings
import weakref
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import CONTEXT, PATIENCE, on_ranks
from small_model import (
    WIDTH,
    WRAPPERS,
    Model,
    assert_same_weights,
    backward,
    batch,
    expert_group,
    share,
    train,
    whole,
    wrap,
)
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import smartmoe
from smartmoe.parallel.polling import wait_until
from smartmoe.parallel.state import mark, readers
from smartmoe.parallel.state.server import Server
from smartmoe.parallel.state.share import share_of

KINDS = "stacked", "modules", "fused"
STACK = "blocks.0.moe.experts.htoh4.weight"


def adam(model):
    named = list(getattr(model, "module", model).named_parameters())
    groups = [[(name, p) for name, p in named if name.endswith("bias") == wanted] for wanted in (False, True)]
    return torch.optim.Adam([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}], 0.01)


def alone(kind="stacked", steps=2, experts=4):
    model = Model(None, kind, experts)
    train(model, optimizer := adam(model), range(steps), part=lambda tokens: tokens)
    return model, optimizer


def trained(wrapper, kind="stacked", steps=2, experts=4, group=None, order=None, seed=0):
    """The bare model, the wrapped one and the optimizer. With an `order`, the experts lie on the ranks in that."""
    bare = Model(group or expert_group(), kind, experts, seed)
    if order:
        for block in bare.blocks:
            block.moe.placement = type(block.moe.placement)(order, block.moe.world_size)
        bare.load_state_dict(Model(None, kind, experts, seed).state_dict())
    model = wrap(bare, wrapper)
    train(model, optimizer := adam(model), range(steps))
    return bare, model, optimizer


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_state(model_state, optimizer_state, reference, optimizer):
    assert list(model_state) == list(reference.state_dict())
    assert_close(dict(model_state), dict(reference.state_dict()))
    assert optimizer_state["param_groups"] == optimizer.state_dict()["param_groups"]
    assert_close(optimizer_state["state"], optimizer.state_dict()["state"])


# A rank guesses from the clock whether its program has come to rest. With this, it never guesses too early.
unhurried = patch.multiple(readers, BLOCKED_SECONDS=600, SETTLE_SECONDS=600, PAUSE_SECONDS=600)


def meet(name):
    """A barrier of two ranks, after which neither can still be found inside an earlier collective."""
    store = dist.group.WORLD.get_group_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{1 - dist.get_rank()}"])


@contextmanager
def late(name, method="_caught_up"):
    """Rank 1 runs the block only once rank 0's request has reached this method of its `Readers`."""
    asked, real = threading.Event(), getattr(readers.Readers, method)

    def noting(*args):
        asked.set()
        return real(*args)

    with patch.object(readers.Readers, method, noting):
        meet(name)
        if dist.get_rank() == 1:
            asked.wait()
        yield


def any_rank_saves_alone(folder, replicas, experts, order):
    group = expert_group(replicas)
    for saver, kind in enumerate(KINDS):
        bare, model, optimizer = trained("ddp", kind, 2, experts, group, order)
        del model  # the state stays whole
        if dist.get_rank() == saver % dist.get_world_size():
            reference = alone(kind, 2, experts)
            assert_same_state(*through_a_file([bare.state_dict(), optimizer.state_dict()]), *reference)
            safetensors.torch.save_model(bare, folder / kind)
            assert_close(safetensors.torch.load_file(folder / kind), dict(reference[0].state_dict()))
        dist.barrier()


@pytest.mark.parametrize(
    ("ranks", "replicas", "experts", "order"), [(2, 1, 4, None), (3, 1, 5, [3, 0, 4, 2, 1]), (4, 2, 4, [1, 2, 3, 0])]
)
def test_under_ddp_any_rank_alone_saves_the_state_of_one_process(tmp_path, ranks, replicas, experts, order):
    on_ranks(ranks, any_rank_saves_alone, tmp_path, replicas, experts, order)


def loads_of_a_whole_state(replicas, experts, order):
    group = expert_group(replicas)
    for kind in KINDS:
        saved, saved_optimizer = alone(kind, 2, experts)
        for wrapper in WRAPPERS:
            bare, model, optimizer = trained(wrapper, kind, 0, experts, group, order, seed=1)
            state, moments = copy.deepcopy((saved.state_dict(), saved_optimizer.state_dict()))
            if wrapper == "fsdp":  # torch itself takes dense weights only as DTensors
                dense = {name: p for name, p in bare.named_parameters() if ".experts." not in name}
                state |= {name: sharded_as(p, state[name]) for name, p in dense.items()}
                for group_ in moments["param_groups"]:
                    for number, name in zip(group_["params"], group_["param_names"]):
                        for key in ("exp_avg", "exp_avg_sq") if name in dense else ():
                            moments["state"][number][key] = sharded_as(dense[name], moments["state"][number][key])
            optimizer.load_state_dict(moments), bare.load_state_dict(state)
            assert bare.blocks[0].moe.placement.order.tolist() == (order or list(range(experts)))
            train(model, optimizer, [2])
            assert_same_weights(model, alone(kind, 3, experts)[0])


def sharded_as(parameter, tensor):
    return dist.tensor.distribute_tensor(tensor, parameter.device_mesh, parameter.placements)


@pytest.mark.parametrize(("ranks", "replicas", "experts", "order"), [(3, 1, 4, None), (4, 2, 4, [2, 1, 3, 0])])
def test_every_wrapper_takes_its_share_of_a_whole_state(ranks, replicas, experts, order):
    on_ranks(ranks, loads_of_a_whole_state, replicas, experts, order)


@unhurried
def slow_and_busy_peers():
    bare, model, optimizer = trained("ddp", steps=1)
    reference, first = alone()[0], dist.get_rank() == 0
    backward(model, share(batch(1)))
    with late("step"):
        optimizer.step()
        if first:
            assert_close(bare.state_dict(), reference.state_dict())
    optimizer.zero_grad(), model(share(batch(2)))  # the other rank waits here

    for name, edit in ("counted", lambda p: p.mul_(2)), ("uncounted", lambda p: p.data.add_(1)):
        with late(name), torch.no_grad():
            for parameter in *bare.parameters(), *reference.parameters():
                edit(parameter)
            if first:
                assert_close(bare.state_dict(), reference.state_dict())
        dist.barrier()

    with late("experts alone", "_settle"):  # no dense weight shows this change
        for each in bare, reference:
            each.get_parameter(STACK).data.add_(1)
        if first:
            assert_close(bare.state_dict(), reference.state_dict())
    dist.barrier()

    meet("all read")
    for _ in range(3):  # no barrier is needed where all ranks read
        kept = copy.deepcopy(bare.state_dict())
        bare.load_state_dict(Model(seed=1).state_dict())
        assert_close(kept, reference.state_dict())
        bare.load_state_dict(kept)
    dist.barrier()

    backward(model, share(batch(2)))
    meet("before the step")
    if first:
        with pytest.raises(RuntimeError, match=r"rank 1 cannot be read: it has gone on .* after `optimizer.step\(\)`"):
            through_a_file(bare.state_dict())
    optimizer.step()
    dist.barrier()


def test_the_state_is_that_of_the_savers_place_in_the_program_or_an_error():
    on_ranks(2, slow_and_busy_peers)


@patch("smartmoe.parallel.state.readers.BLOCKED_SECONDS", 0.3)
def swapped_weights():
    bare, _, _ = trained("ddp")
    first, trained_weights = dist.get_rank() == 0, [p.detach().clone() for p in bare.parameters()]

    def swap(factor):
        for parameter, weight in zip(bare.parameters(), trained_weights):
            parameter.data.copy_(factor * weight)

    for ours, theirs in (2, 1), (1, 2), (2, 2):  # the other rank has swapped back already, or in already, or waits
        swap(ours if first else theirs)
        meet(f"swapped to {ours} and {theirs}")
        if first and ours != theirs:
            with pytest.raises(RuntimeError, match="not made the same"):
                through_a_file(bare.state_dict())
        elif first:
            assert_close(through_a_file(bare.state_dict())[STACK], 2 * alone()[0].state_dict()[STACK])
        dist.barrier()

    bare, _, optimizer = trained("ddp")  # dense weights that have drifted apart keep no one from saving
    for parameter in bare.parameters():
        parameter.data += dist.get_rank()
    optimizer.step()
    meet("stepped")
    assert len(through_a_file(bare.state_dict())[STACK]) == 4
    dist.barrier()


def test_weights_that_are_swapped_round_a_save_never_give_a_mixed_state():
    on_ranks(2, swapped_weights)


def steps_with_closures():
    bare, model, optimizer = trained("ddp", steps=0)
    for step in range(3):
        closure = partial(backward, model, share(batch(step)))
        optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)
        optimizer.zero_grad()
        if dist.get_rank() == 0:  # the other rank is inside its next step by now
            assert_same_state(*through_a_file([bare.state_dict(), optimizer.state_dict()]), *alone(steps=step + 1))
    dist.barrier()


def test_a_rank_saves_alone_while_the_others_wait_in_a_closure():
    on_ranks(2, steps_with_closures)


@patch("smartmoe.parallel.state.readers.BLOCKED_SECONDS", 0.3)
def averages_from_before_the_wrapper():
    first, runs = dist.get_rank() == 0, []
    for bare in Model(expert_group()), Model():
        average, forgotten, spread = copy.deepcopy(bare), copy.deepcopy(bare), not runs
        model = wrap(bare, "ddp") if spread else bare
        train(model, adam(model), [0], part=share if spread else lambda tokens: tokens)
        meet(f"trained {spread}")
        for old, new in zip(average.state_dict().values(), bare.state_dict().values(), strict=True):
            old.lerp_(new, 0.25)
        runs.append(through_a_file(average.state_dict()) if first else {})
        if first and spread:
            with torch.no_grad():
                forgotten.get_parameter(STACK).lerp_(bare.get_parameter(STACK), 0.25)
            with pytest.raises(RuntimeError, match="Update a moving average, and swap it in, on all ranks"):
                through_a_file(forgotten.state_dict())
        dist.barrier()
    assert_close(*runs)


def test_a_moving_average_that_was_copied_before_wrapping_is_whole_too():
    on_ranks(2, averages_from_before_the_wrapper)


def a_rank_without_module_experts():
    bare, _, optimizer = trained("ddp", "modules", experts=2)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    if dist.get_rank() == 2:
        with pytest.raises(ValueError, match="holds no expert of a layer.* Save on rank 0"):
            through_a_file(optimizer.state_dict())
        assert through_a_file(alone()[1].state_dict())  # another model's
    else:
        assert_same_state(*through_a_file([bare.state_dict(), optimizer.state_dict()]), *alone("modules", experts=2))
    dist.barrier()


def test_a_rank_without_module_experts_cannot_store_an_optimizer_state_that_lacks_them():
    on_ranks(3, a_rank_without_module_experts)


def without_gloo():
    def one_rank_fails(*args):
        gloo = real(*args)
        dist.barrier()  # or rank 1 might hang up while rank 0 is still connecting
        if dist.get_rank():
            raise RuntimeError("no such interface")
        return gloo

    real = dist.ProcessGroupGloo
    with patch.object(dist, "ProcessGroupGloo", one_rank_fails), pytest.warns(match="no such interface.*GLOO_SOCKET"):
        bare, _, optimizer = trained("ddp")
    weights, moments = through_a_file([bare.state_dict(), optimizer.state_dict()])
    assert weights["blocks.0.moe.rank"].tolist() == [dist.get_rank(), 2]
    bare, model, optimizer = trained("ddp", steps=0, seed=1)
    bare.load_state_dict(weights), optimizer.load_state_dict(moments)
    train(model, optimizer, [2])
    assert_same_weights(model, alone(steps=3)[0])


def test_ranks_that_gloo_does_not_connect_train_and_save_their_shares():
    on_ranks(2, without_gloo)


@contextmanager
def nothing_fetched():
    with patch.object(Server, "ask", side_effect=AssertionError("fetched")):
        yield


def ranks_that_do_not_write(folder):
    from accelerate.utils.other import clean_state_dict_for_safetensors

    bare, _, optimizer = trained("ddp")
    safetensors.torch.save_model(alone(steps=1)[0], folder / str(dist.get_rank()))
    with nothing_fetched():
        state = clean_state_dict_for_safetensors(bare.state_dict())
        assert state[STACK].shape[0] == 4 and list(state) == list(Model().state_dict()) and repr(state)
        bare.load_state_dict({key: value.detach().to("cpu") for key, value in state.items()})
        optimizer.load_state_dict(optimizer.state_dict())
        assert_same_weights(bare, alone()[0])
        safetensors.torch.load_model(bare, folder / str(dist.get_rank()))
    assert_same_weights(bare, alone(steps=1)[0])


def test_ranks_that_pass_the_state_around_or_load_one_fetch_nothing(tmp_path):
    on_ranks(2, ranks_that_do_not_write, tmp_path)


@unhurried
def writes_and_averages():
    for kind in "stacked", "modules":
        runs = []
        for bare, model, optimizer in trained("ddp", kind, 0), (*[(one := alone(kind, 0))[0]] * 2, one[1]):
            average, kept = copy.deepcopy(bare), bare.state_dict()
            for step in range(2):
                train(model, optimizer, [step], part=share if model is not bare else lambda tokens: tokens)
                meet(f"{kind} {len(runs)} {step}")
                for old, new in zip(average.state_dict().values(), bare.state_dict().values(), strict=True):
                    old.lerp_(new, 0.25) if step else old.copy_(0.5 * old + 0.5 * new)
            if kind == "stacked":
                kept[STACK][1] = 3.0
                kept[STACK].data[2:, 0].zero_()
            runs.append([{key: value.clone() for key, value in each.items()} for each in (average.state_dict(), kept)])
        assert_close(*runs)
        dist.barrier()


def test_writes_and_moving_averages_act_as_in_one_process():
    on_ranks(2, writes_and_averages)


def state_that_mixes_experts():
    model = wrap(Model(expert_group()), "ddp")
    train(model, optimizer := torch.optim.Adafactor(model.parameters()), [0])
    with pytest.raises(ValueError, match="'htoh4.bias/col_var' mixes the experts .* smartmoe.save_checkpoint"):
        optimizer.state_dict()

    layer = smartmoe.FMoETransformerMLP(2, WIDTH, 8, nn.PReLU(), world_size=2).double()
    model, optimizer = wrap(layer, "ddp"), torch.optim.NAdam(layer.experts.htoh4.parameters())
    assert through_a_file(layer.state_dict())["experts.activation.weight"].tolist() == [0.25]
    train(model, optimizer, [0])
    assert through_a_file(optimizer.state_dict())["state"][0]["mu_product"] < 1
    dist.barrier()
    layer.experts.activation.weight.grad += dist.get_rank()
    torch.optim.SGD(layer.parameters(), 1).step()
    with pytest.raises(ValueError, match="'activation.weight' mixes the experts"):
        through_a_file(layer.state_dict())
    dist.barrier()


def test_state_that_mixes_a_ranks_experts_is_refused_by_name():
    on_ranks(2, state_that_mixes_experts)


def eight_bits():
    from torchao.optim import AdamW8bit

    def build():
        torch.manual_seed(0)
        layer = smartmoe.FMoETransformerMLP(2, 64, 64, world_size=2)
        return layer, wrap(layer, "ddp"), AdamW8bit(layer.experts.parameters())

    def step(layer, model, optimizer):
        model(x).square().sum().backward(), optimizer.step(), optimizer.zero_grad()
        return layer(x)

    x, unbroken, resumed = share(torch.randn(32, 64)), build(), build()
    with torch.compiler.set_stance("force_eager"):
        step(*unbroken)
        weights, moments = through_a_file([unbroken[0].state_dict(), unbroken[2].state_dict()])
        assert (type(first := moments["state"][0]["exp_avg"]).__name__, len(first)) == ("OptimState8bit", 4)
        resumed[0].load_state_dict(weights), resumed[2].load_state_dict(moments)
        assert torch.equal(step(*resumed), step(*unbroken))


def test_quantised_optimizer_state_stays_exact_under_ddp():
    on_ranks(2, eight_bits)


def states_for_dcp(bare, optimizer, kind):
    if kind == "modules":
        return {"model": bare.state_dict(), "optimizer": optimizer.state_dict()}
    return dict(zip(("model", "optimizer"), dsd.get_state_dict(bare, optimizer)))


def dcp_save(folder, replicas, order):
    group = expert_group(replicas)
    for wrapper in "ddp", "fsdp":
        for kind in "stacked", "modules":
            bare, _, optimizer = trained(wrapper, kind, group=group, order=order)
            state = states_for_dcp(bare, optimizer, kind)
            if (wrapper, kind) == ("fsdp", "stacked"):
                assert isinstance(state["model"][STACK], DTensor)
                assert len(bare.get_parameter(STACK)) == len(bare.blocks[0].moe.placement.experts_of(group.rank()))
                assert_close({k: whole(v) for k, v in bare.state_dict().items()}, dict(alone()[0].state_dict()))
            if kind == "stacked":
                dcp.async_save(state, checkpoint_id=folder / kind / wrapper).result()
            else:
                dcp.save(state, checkpoint_id=folder / kind / wrapper)


def dcp_resume(folder, replicas):
    group = expert_group(replicas)
    for saved in sorted(folder.glob("*/*")):
        kind = saved.parent.name
        for wrapper in "ddp", "fsdp":
            bare, model, optimizer = trained(wrapper, kind, 1, group=group, seed=1)
            dcp.load(state := states_for_dcp(bare, optimizer, kind), checkpoint_id=saved)
            if kind == "modules":
                bare.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
            else:
                dsd.set_state_dict(
                    bare, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
                )
            train(model, optimizer, [2])
            assert_same_weights(model, alone(kind, 3)[0])


@pytest.mark.parametrize(("saving", "loading"), [((4, 2, None), (3, 1)), ((2, 1, [3, 0, 1, 2]), (4, 2))])
def test_torch_distributed_checkpoint_saves_and_reshards_under_ddp_and_fsdp(tmp_path, saving, loading):
    on_ranks(saving[0], dcp_save, tmp_path, *saving[1:])
    on_ranks(loading[0], dcp_resume, tmp_path, loading[1])


def module_experts_by_name(folder, replicas, experts, order):
    group, (reference, its_optimizer) = expert_group(replicas), alone("modules", 2, experts)
    wanted = dsd.get_state_dict(reference, its_optimizer)
    for saving, loading in ("ddp", "fsdp"), ("fsdp", "ddp"):
        _, model, optimizer = trained(saving, "modules", 2, experts, group, order)
        full = dsd.StateDictOptions(full_state_dict=True)
        weights, moments = through_a_file(dsd.get_state_dict(model, optimizer, options=full))
        assert_close((weights, moments["state"]), (dict(wanted[0]), wanted[1]["state"]))
        assert moments["param_groups"] == wanted[1]["param_groups"]
        dcp.save(states_for_dcp(model, optimizer, "by name"), checkpoint_id=folder / saving)

        for options in full, None:
            _, model, optimizer = trained(loading, "modules", 0, experts, group, order and order[::-1], seed=1)
            if not options:
                dcp.load(state := states_for_dcp(model, optimizer, "by name"), checkpoint_id=folder / saving)
                weights, moments = state.values()
            dsd.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options)
            train(model, optimizer, [2])
            assert_same_weights(model, alone("modules", 3, experts)[0])
            for ours, theirs in zip(optimizer.state_dict()["param_groups"], wanted[1]["param_groups"], strict=True):
                assert (ours["lr"], ours["param_names"]) == (theirs["lr"], theirs["param_names"])
    broadcast = dsd.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with pytest.raises(ValueError, match="broadcast_from_rank0 cannot .* Give all ranks the full state"):
        dsd.set_model_state_dict(model, weights, options=broadcast)


@pytest.mark.parametrize(("ranks", "replicas", "experts", "order"), [(2, 1, 5, [3, 0, 4, 1, 2]), (4, 2, 4, None)])
def test_get_state_dict_and_set_state_dict_take_module_experts(tmp_path, ranks, replicas, experts, order):
    on_ranks(ranks, module_experts_by_name, tmp_path, replicas, experts, order)


def loads_in_place(folder):
    dcp.save(trained("fsdp")[0].state_dict(), checkpoint_id=folder)
    for wrapper in "ddp", "fsdp":
        for order in None, [3, 0, 1, 2]:
            bare = trained(wrapper, steps=0, order=order, seed=1)[0]
            dcp.load(bare.state_dict(), checkpoint_id=folder)
            assert_same_weights(bare, alone()[0])


def test_torch_distributed_checkpoint_fills_the_model_itself_wherever_its_experts_are(tmp_path):
    on_ranks(2, loads_in_place, tmp_path)


def loads_on_one_rank():
    for wrapper in "ddp", "grouped":
        model = Model(expert_group(), seed=1)
        if dist.get_rank() == 0:
            model.load_state_dict(Model().state_dict())
        with pytest.raises(ValueError, match="only some ranks have loaded .* Load it on all ranks"):
            wrap(model, wrapper)
        model.load_state_dict(Model().state_dict())
        assert_same_weights(wrap(model, wrapper), Model())

    bare, _, optimizer = trained("ddp")
    if dist.get_rank() == 0:
        (single := Model(seed=1)).load_state_dict(bare.state_dict(), assign=True)
        (single_optimizer := adam(single)).load_state_dict(optimizer.state_dict())
        train(single, single_optimizer, [2], part=lambda tokens: tokens)
        assert_same_weights(single, alone(steps=3)[0])
    dist.barrier()


def test_one_rank_alone_may_load_into_a_model_of_its_own_but_not_into_a_spread_one():
    on_ranks(2, loads_on_one_rank)


def full_state_dicts(replicas):
    group, (reference, _) = expert_group(replicas), alone()
    for wrapper in "ddp", "fsdp":
        for broadcast in False, True:
            options = dsd.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast, cpu_offload=broadcast)
            _, model, optimizer = trained(wrapper, group=group)
            weights, moments = copy.deepcopy(dsd.get_state_dict(model, optimizer, options=options))
            if weights:
                assert_close(dict(weights), dict(reference.state_dict()))
            _, model, optimizer = trained(wrapper, steps=0, group=group, seed=1)
            dsd.set_model_state_dict(model, weights, options=options)
            dsd.set_optimizer_state_dict(model, optimizer, moments, options=options)
            train(model, optimizer, [2])
            assert_same_weights(model, alone(steps=3)[0])


def test_torchs_full_state_dicts_hold_all_experts_and_load():
    on_ranks(4, full_state_dicts, 2)


def from_rank(source, value):
    dist.broadcast_object_list(box := [value], source)
    return box[0]


@contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*have not stored")
        yield


@patch.object(mark, "PATIENCE_SECONDS", 600)
def marked_shares():
    formats = [
        through_a_file,
        lambda state: safetensors.torch.load(safetensors.torch.save(dict(state))),
        lambda state: {key: torch.from_numpy(value.numpy()) for key, value in state.items()},
        lambda state: through_a_file({key: value.cpu().bfloat16().double() for key, value in state.items()}),
    ]
    for kind in "stacked", "modules":
        bare, _, optimizer = trained("grouped", kind)
        with no_warning():
            files = [each(bare.state_dict()) for each in formats]
            moments, pickled = through_a_file(optimizer.state_dict()), pickle.dumps(bare)
        loads = [
            *((bare.load_state_dict, file) for file in files),
            (optimizer.load_state_dict, moments),
            (pickle.loads, pickled),
        ]
        for load, own in loads:
            load(own)
            first = from_rank(0, own)
            if dist.get_rank():
                with pytest.raises(ValueError, match="only the experts of rank 0 of 2, which would replace .* rank 1"):
                    load(first)
        bare.load_state_dict({key: value for key, value in from_rank(0, files[0]).items() if not key.endswith(".rank")})
        assert_close(from_rank(0, list(bare.parameters())), list(bare.parameters()))


def test_a_share_is_refused_on_another_rank_whatever_file_it_went_through():
    on_ranks(2, marked_shares)


def only_rank_0_stores(folder):
    bare, _, optimizer = trained("grouped")
    state, moments = bare.state_dict(), optimizer.state_dict()
    stores = [
        lambda: torch.save({key: value.clone() for key, value in state.items()}, folder / "copy"),
        lambda: safetensors.torch.save_model(bare, folder / "safetensors"),
        lambda: torch.save(moments, folder / "optimizer"),
        lambda: torch.save(bare, folder / "pickle"),
    ]
    for store in stores if dist.get_rank() == 0 else ():
        with patch.object(mark, "PATIENCE_SECONDS", 0), pytest.warns(UserWarning, match=r"ranks \[1\] have not stored"):
            store()
    if dist.get_rank() == 0:
        with no_warning():
            safetensors.torch.load_model(bare, folder / "safetensors"), copy.deepcopy(bare.state_dict())


def test_the_job_hears_at_once_if_only_some_ranks_store_their_share(tmp_path):
    on_ranks(2, only_rank_0_stores, tmp_path)


def files_for_each_rank():
    for wrapper in "ddp", "fsdp":
        bare, _, optimizer = trained(wrapper, order=[3, 0, 1, 2])
        with smartmoe.local_state_dicts():
            weights, moments = copy.deepcopy((bare.state_dict(), optimizer.state_dict()))
        assert len(weights[STACK]) == 2
        for marked in True, False:  # the first release had no marks
            if not marked:
                weights = {key: value for key, value in weights.items() if not key.endswith(".rank")}
                moments["state"] = {
                    i: {k: v for k, v in s.items() if k != "expert_rank"} for i, s in moments["state"].items()
                }
            bare, model, optimizer = trained(wrapper, steps=0, seed=1)
            bare.load_state_dict(weights), optimizer.load_state_dict(copy.deepcopy(moments))
            train(model, optimizer, [2])
            assert_same_weights(model, alone(steps=3)[0])


def test_each_ranks_own_share_can_still_be_saved_and_loaded():
    on_ranks(2, files_for_each_rank)


def dropped_models():
    bare, model, optimizer = trained("ddp")
    ours, weights = share_of(bare.blocks[0].moe).readers, weakref.ref(bare.get_parameter(STACK))
    if dist.get_rank() == 1:
        del bare, model, optimizer
        gc.collect()
        assert weights() is None
    dist.barrier()
    if dist.get_rank() == 0:
        assert_same_state(*through_a_file([bare.state_dict(), optimizer.state_dict()]), *alone())
        del bare, model, optimizer
        gc.collect()
    assert wait_until(lambda: not ours.kept, 60 * PATIENCE)


def test_a_rank_that_has_dropped_its_model_keeps_the_experts_until_all_have():
    on_ranks(2, dropped_models)


def job(rank, folder, ending):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    bare, _, optimizer = trained("ddp")
    meet("trained")
    if ending == "saves last":
        dist.destroy_process_group()
        if rank == 1:  # its server leaves when the program has ended
            server = share_of(bare.blocks[0].moe).readers.server
            leave = server.leave
            server.leave = lambda **options: (leave(**options), (folder / "ended").touch())
        else:
            while not (folder / "ended").exists():
                time.sleep(0.01)
            torch.save([bare.state_dict(), optimizer.state_dict()], folder / "state")
    elif rank == 0:
        with pytest.raises(RuntimeError):
            dist.barrier()
        with pytest.raises(RuntimeError, match="the experts of rank 1 can no longer be read"):
            torch.save(bare.state_dict(), folder / "state")
    elif ending == "fails":
        sys.exit(3)
    elif ending == "dies":
        os._exit(3)


@pytest.mark.parametrize(("ending", "status"), [("saves last", 0), ("fails", 3), ("dies", 3), ("leaves early", 0)])
def test_a_rank_outlasts_a_save_but_never_keeps_a_rank_waiting(tmp_path, ending, status):
    ranks = [CONTEXT.Process(target=job, args=(rank, tmp_path, ending), daemon=True) for rank in range(2)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60 * PATIENCE)
        assert [process.exitcode for process in ranks] == [0, status]
    finally:
        for process in ranks:
            process.kill()
    if ending == "saves last":
        assert_same_state(*torch.load(tmp_path / "state"), *alone())
