"""A transformers model's balance loss: collected, added to its output, or attached, it counts exactly once."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from tiny_models import SPARSE, tiny, tokens_of
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import smartmoe
from smartmoe.gates import TopKGate
from smartmoe.models.routers import RouterBalance

CHECKPOINTING = [None, {"use_reentrant": False}, {"use_reentrant": True}]
IDS = tokens_of(0)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if "experts" not in name and p.grad is not None}
    model.zero_grad()
    return found


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def by_definition(logits, top_k, real=slice(None)):
    chances = logits[real].softmax(-1)
    slots = F.one_hot(chances.topk(top_k).indices, chances.shape[1]).float().mean((0, 1))
    return chances.shape[1] * slots @ chances.mean(0)


def collected_on_ranks(folder):
    rows = torch.cat([IDS, IDS.flip(1)])
    mask = torch.ones_like(rows)
    mask[0, 3:] = 0
    plain = AutoModelForCausalLM.from_pretrained(folder).train()
    layers = plain(rows, mask, output_router_logits=True).router_logits
    expected = sum(by_definition(logits, 2, mask.flatten().bool()) for logits in layers)
    expected.backward()
    expected_gradients = gradients(plain)
    for checkpointing in CHECKPOINTING:
        model = smartmoe.from_pretrained(folder).train()
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        output = (wrapped := DistributedDataParallel(model))(*(t.chunk(2)[dist.get_rank()] for t in (rows, mask)))
        (0 * output.logits.sum() + (loss := smartmoe.balance_loss(wrapped))).backward()
        dist.all_reduce(loss := loss.detach() / 2)
        assert_close(loss, expected)
        found = gradients(model)
        assert_close({name: found[name] for name in expected_gradients}, expected_gradients)


def test_a_hugging_face_models_loss_is_that_of_all_ranks_real_tokens(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    on_ranks(2, collected_on_ranks, tmp_path)


@pytest.mark.parametrize("family", SPARSE)
def test_every_family_has_a_loss_in_every_mode(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    model = smartmoe.from_pretrained(tmp_path)
    with torch.no_grad():
        model(IDS)
    assert (evaluated := smartmoe.balance_loss(model)) > 0.5
    model.train()(IDS)
    (loss := smartmoe.balance_loss(model)).backward()
    assert_close(loss, evaluated)
    routers = [each for each in model.modules() if isinstance(getattr(each, "balance", None), RouterBalance)]
    assert routers and all(next(router.parameters()).grad is not None for router in routers)


def test_a_model_whose_routers_are_unknown_is_refused():
    with pytest.raises(ValueError, match="smartmoe.from_pretrained"):
        smartmoe.balance_loss(tiny("mixtral"))


def test_calls_without_a_backward_do_not_pile_up(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    model, inputs = smartmoe.from_pretrained(tmp_path), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    for _ in range(3):
        model(IDS)
    gc.collect()
    assert [each() is None for each in inputs[:2]] == [True, True]


def upcycled(family="llama", checkpointing=None, **changes):
    model = smartmoe.replace_mlps(tiny(family, **changes).train(), 4)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    return model


def by_hand(model, weight, scale=1.0):
    """The loss and gradients of a loop that makes its loss from the logits, and collects the balance loss."""
    loss = F.cross_entropy(model(IDS).logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    balance = smartmoe.balance_loss(model)
    (scale * (loss + weight * balance)).backward()
    return loss.detach(), balance.detach(), gradients(model)


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_an_upcycled_model_is_balanced_once(checkpointing):
    model = upcycled(checkpointing=checkpointing)
    expected_loss, _, expected = by_hand(model, 0.01, scale=64)
    for return_dict in True, False:
        (64 * (loss := model(IDS, labels=IDS, return_dict=return_dict)[0])).backward()
        assert_close((loss, gradients(model)), (expected_loss, expected))
    expected = by_hand(model, 0.5)[2]
    (model(IDS, labels=IDS).loss + 0.5 * smartmoe.balance_loss(model)).backward()
    assert_close(gradients(model), expected)


def test_logging_the_loss_does_not_take_it_away():
    model = upcycled(router_aux_loss_coef=0.5)
    _, balance, expected = by_hand(model, 0.5)
    loss = model(IDS, labels=IDS).loss
    assert smartmoe.balance_loss(model).item() == pytest.approx(balance.item())
    loss.backward()
    assert_close(gradients(model), expected)


def test_accumulation_by_trainers_count_of_labels_keeps_the_weight():
    model = upcycled(router_aux_loss_coef=0.5)
    expected = by_hand(model, 0.5)[2]
    for _ in range(3):
        model(IDS, labels=IDS, num_items_in_batch=3 * IDS[:, 1:].numel()).loss.backward()
    assert_close(gradients(model), expected)


def one_rank_trains_alone():
    model = smartmoe.replace_mlps(tiny("llama", router_aux_loss_coef=1).train(), 4, world_size=1)
    if dist.get_rank() == 0:
        model(IDS, labels=IDS).loss.backward()
        return [gate.gate.weight.grad.tolist() for gate in model.modules() if isinstance(gate, TopKGate)]


def test_a_model_that_is_not_spread_waits_for_no_other_rank():
    model = upcycled()
    expected = [grad for name, grad in by_hand(model, 1)[2].items() if name.endswith("gate.gate.weight")]
    assert_close(torch.tensor(on_ranks(2, one_rank_trains_alone)[0]), torch.stack(expected))


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@pytest.mark.parametrize("kind", ["upcycled", "pretrained"])
def test_an_attached_loss_is_added_to_the_output_and_scaled_with_it(kind, checkpointing, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    model = upcycled() if kind == "upcycled" else smartmoe.from_pretrained(tmp_path).train()
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    plain_loss, balance, expected = by_hand(model, 0.5, scale=8)
    unscaled = by_hand(model, 0.5)[2]
    smartmoe.attach_balance_loss(model, 0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(loss := model(IDS, labels=IDS).loss).backward()
    assert_close(loss, plain_loss + 0.5 * balance)
    assert_close(gradients(model), expected)
    assert_close(by_hand(model, 0)[2], unscaled)  # without labels it joins the backward pass by itself


def test_an_attached_loss_gives_way_to_that_of_transformers(tmp_path):
    tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5).save_pretrained(tmp_path)
    plain, model = AutoModelForCausalLM.from_pretrained(tmp_path).train(), smartmoe.from_pretrained(tmp_path).train()
    smartmoe.attach_balance_loss(model, 0.5)
    for each in plain, model:
        each(IDS, labels=IDS).loss.backward()
    assert_close(gradients(model), gradients(plain))


def test_the_loss_counts_once_in_compiled_code_too(tmp_path):
    tiny("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    for model in upcycled(num_hidden_layers=1), smartmoe.from_pretrained(tmp_path).train():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        by_default, expected = (by_hand(model, w)[2] for w in (0.01 * (model.config.model_type == "llama"), 0.5))
        compiled(IDS, labels=IDS).loss.backward()
        assert_close(gradients(model), by_default)
        smartmoe.balance_loss(model)
        (compiled(IDS, labels=IDS).loss + 0.5 * smartmoe.balance_loss(model)).backward()
        assert_close(gradients(model), expected)
        smartmoe.attach_balance_loss(model, 0.5)
        (2 * compiled(IDS, labels=IDS).loss).backward()
        assert_close({name: gradient / 2 for name, gradient in gradients(model).items()}, expected)
