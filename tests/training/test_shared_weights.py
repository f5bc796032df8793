"""Experts whose weights are also used by a dense module, another layer or a moving average."""

import copy

import pytest
import torch
from ranks import on_ranks
from reference import SLOW_LINK, pretend
from small_model import (
    TOKENS,
    WRAPPERS,
    Model,
    assert_same_gradients,
    assert_same_weights,
    backward,
    batch,
    expert_group,
    reduce,
    share,
    wrap,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel

import smartmoe

PAIRS = torch.tensor([[0, 2], [1, 3]]).repeat(TOKENS // 2, 1)  # each pair is better off on one rank


def tied(group, everywhere=False):
    """Either the first expert has the tie, or all have."""
    model = Model(group, "modules")
    for expert in model.blocks[0].moe.experts[: None if everywhere else 1 - model.blocks[0].moe.rank]:
        expert[0].weight = model.blocks[1].before.weight
    return model


def ties():
    def refusal():
        return pytest.raises(ValueError, match=r"blocks\.1\.before\.weight is both a dense weight")

    for wrapper in WRAPPERS:
        with refusal():
            wrap(tied(expert_group()), wrapper)
    with refusal():
        wrap(tied(expert_group()).requires_grad_(False), "grouped")
    model, reference = tied(expert_group(), True), tied(None, True)
    for each in model, reference:
        each.blocks[1].before.weight.requires_grad_(False)
    wrapped = wrap(model, "grouped")
    backward(wrapped, share(batch(0))), reduce(wrapped), backward(reference, batch(0))
    assert_same_gradients(wrapped, reference)
    model.requires_grad_(True)
    with refusal():
        wrapped(share(batch(0)))
    with refusal():
        tied(expert_group())(share(batch(0)))


def test_a_weight_tied_to_the_dense_model_is_refused_on_every_rank_if_it_trains():
    on_ranks(2, ties)


def with_common_weight(group, kind, experts=4):
    model = Model(group, kind, experts)
    for block in model.blocks:
        if kind == "stacked":
            block.moe.experts.activation = nn.PReLU().double()
        else:
            torch.manual_seed(5)
            common = nn.Linear(8, 8).double()
            for expert in block.moe.experts:
                expert.append(common)
    return model


def common_weights():
    group, lopsided = expert_group(2), torch.tensor([[0, 1]]).repeat(TOKENS, 1)
    for wrapper, kind in zip(WRAPPERS * 2, ["stacked"] * 3 + ["modules"] * 3):
        model, reference = wrap(with_common_weight(group, kind), wrapper), with_common_weight(None, kind)
        for choice in PAIRS, lopsided:  # the second accumulates, and gives one rank no tokens
            backward(model, share(batch(0)), share(choice)), backward(reference, batch(0), choice)
        reduce(model)
        for clip in smartmoe.clip_grad_norm_, lambda each, limit: nn.utils.clip_grad_norm_(each.parameters(), limit):
            torch.testing.assert_close(clip(model, 0.1), clip(reference, 0.1))
        for each in model, reference:
            torch.optim.SGD(each.parameters(), 10).step()
        torch.testing.assert_close(model(share(batch(1))), share(reference(batch(1))))
    with pytest.raises(ValueError, match="share 'activation.weight', but some ranks hold none"):
        wrap(with_common_weight(group, "stacked", experts=1), "grouped")


def test_a_weight_that_all_experts_share_is_one_weight():
    on_ranks(4, common_weights)


def unshadowed(group, kind="stacked"):
    model = Model(group, kind)
    for block in model.blocks:
        block.moe.settings.shadow = False
    return model


def step(model, optimizer, x, choice):
    backward(model, x, choice), reduce(model), optimizer.step(), optimizer.zero_grad()


def one_stack_for_two_layers():
    group = expert_group(2)
    pretend(SLOW_LINK, group=group)
    for wrapper in WRAPPERS:
        bare, reference = unshadowed(group), Model()
        for each in bare, reference:
            each.blocks[1].moe.experts = each.blocks[0].moe.experts
        model = wrap(bare, wrapper)
        ours, theirs = (torch.optim.Adam(each.parameters(), 0.01) for each in (model, reference))
        for turn in range(5):
            step(model, ours, share(batch(turn)), share(PAIRS)), step(reference, theirs, batch(turn), PAIRS)
            if turn == 2:
                assert list(smartmoe.rebalance(bare, ours, steps=10**12)) == ["blocks.0.moe", "blocks.1.moe"]
        assert_same_weights(model, reference)


def test_layers_that_share_a_stack_train_and_move_as_one():
    on_ranks(4, one_stack_for_two_layers)


def moving_averages():
    pretend(SLOW_LINK)
    for kind in "stacked", "modules":
        model, reference, x = unshadowed(expert_group(), kind), Model(None, kind), batch(9)
        loaded, unrelated, rival = Model(expert_group(), kind), Model(expert_group(), kind), copy.deepcopy(model)
        loaded.load_state_dict(model.state_dict())
        averaged, teacher = AveragedModel(model), copy.deepcopy(model).requires_grad_(False)
        tensors, expected = [p.detach().clone() for p in model.parameters()], copy.deepcopy(reference)
        wrapped = wrap(model, "ddp")
        ours, theirs, _its_own = (torch.optim.Adam(each.parameters(), 0.01) for each in (model, reference, rival))
        averages = [list(each.parameters()) for each in (averaged, teacher, loaded, unrelated)] + [tensors]
        for turn in range(4):
            step(wrapped, ours, share(batch(turn)), share(PAIRS)), step(reference, theirs, batch(turn), PAIRS)
            if turn == 1:  # the optimizer is left out on purpose
                assert len(smartmoe.rebalance(model, steps=10**12, copies=[unrelated, tensors])) == 2
            with torch.no_grad():
                for average in averages:
                    torch._foreach_lerp_(average, list(model.parameters()), 0.3)
                torch._foreach_lerp_(list(expected.parameters()), list(reference.parameters()), 0.3)
        assert_same_weights(model, reference)
        for average in averaged, teacher, loaded, unrelated:
            torch.testing.assert_close(average(share(x)), share(expected(x)))
        torch.testing.assert_close(tensors, averages[0])
        assert rival.blocks[0].moe.placement.is_contiguous
        with pytest.raises(ValueError, match="each of copies="):
            smartmoe.rebalance(model, ours, copies=[tensors[1:]])

    student = unshadowed(expert_group())
    both = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})
    backward(student, share(x), share(PAIRS)), both["teacher"](share(x), share(PAIRS) // 2)
    assert len(smartmoe.rebalance(both, torch.optim.SGD(both.parameters()), steps=10**12)) == 2
    torch.testing.assert_close(both["teacher"].state_dict(), student.state_dict())


def test_moving_averages_move_with_the_model():
    on_ranks(2, moving_averages)
