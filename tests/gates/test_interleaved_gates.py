"""Interleaved micro-batches leave what the plain loop leaves: the losses, gradients, biases and loads.

Each micro-batch seeds its own random stream, so noise and dropout agree too.
"""

from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from every_gate import GATES, build_layer, tokens
from ranks import on_ranks
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import smartmoe
from smartmoe.gates import BaseGate, TopKGate, padding_of

REENTRANT, PLAIN = (partial(checkpoint, use_reentrant=kind) for kind in (True, False))
SELECTIVE = partial(PLAIN, context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]))


def directly(block, x):
    return block(x)


def nested(block, x):
    return PLAIN(partial(PLAIN, block), x)


WRAPS = directly, REENTRANT, PLAIN, SELECTIVE, nested


def plain_loop(micro_step, items, model=None):
    return [micro_step(item) for item in items]


class Model(nn.Module):
    def __init__(self, make_layer, wrap=directly):
        super().__init__()
        self.layers, self.wrap = nn.ModuleList(make_layer(seed=seed) for seed in range(2)), wrap

    def forward(self, x):
        for layer in self.layers:
            x = self.wrap(partial(block, layer), x)
        return x


def block(layer, x):
    return x + nn.functional.dropout(layer(nn.functional.dropout(x, 0.2)), 0.2).tanh()


def batch(index, rank=None):
    torch.manual_seed(index)
    return tokens(12, 10 * index + (dist.get_rank() if rank is None else rank)).requires_grad_()


def set_masks(model, index):
    for layer in model.layers:
        layer.mask = None if index == 1 else (torch.arange(12) + index) % 4 == 0
        layer.mask_dict = {1: torch.full((8,), float(index))}


def training(model, index):
    balance = (output := model(x := batch(index))).new_zeros(()) + smartmoe.balance_loss(model)
    (output.square().mean() + (1 + index) * balance).backward()
    return output.detach(), balance.detach(), x.grad


def with_masks(model, index):
    set_masks(model, index)
    return training(model, index)


def results_of(loop, model, micro_step, steps=1, count=4):
    """All that the steps leave behind, with the losses that the micro-batches have not collected."""
    results, optimizer = [], torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        results += loop(partial(micro_step, model), range(count), model), smartmoe.balance_loss(model).detach()
        results.append([weight.grad for weight in model.parameters()])
        optimizer.step(), optimizer.zero_grad()
        results += deepcopy(list(model.buffers())), [tuple(load) for load in smartmoe.load_statistics(model).values()]
    return results


def assert_as_plain_loop(make_model, micro_step, name="", tolerance=None, **options):
    got, want = (results_of(loop, make_model(), micro_step, **options) for loop in (smartmoe.interleave, plain_loop))
    assert_close(got, want, atol=tolerance, rtol=tolerance, msg=lambda text: f"{name}: {text}")


def model_of(name, wrap=directly, **options):
    return partial(Model, partial(build_layer, name, **options), wrap)


def check_every_gate():
    for name in GATES:
        assert_as_plain_loop(model_of(name, d_shared=4), with_masks, name)


def check_checkpointing():
    for wrap in WRAPS[1:]:
        for name in "switch", "deepseek":  # one is random and communicates, and the other moves a bias
            assert_as_plain_loop(model_of(name, wrap), with_masks, f"{name} {wrap}", count=3)
    assert not is_in_torch_dispatch_mode()


def check_two_calls_with_their_own_masks():
    def micro_step(model, index):
        loss = 0
        for call in index, index + 1:
            set_masks(model, call)
            loss = loss + model(batch(call)).square().mean() + model.layers[call % 2].gate.get_loss()
        (loss + smartmoe.balance_loss(model)).backward()
        return loss.detach()

    for wrap in REENTRANT, nested:
        assert_as_plain_loop(model_of("noisy", wrap), micro_step, wrap, count=3)


def check_masks_before_and_after():
    def results(loop):
        model = model_of("mixtral", REENTRANT)()
        set_masks(model, 0)
        found = [training(model, 0), loop(partial(training, model), range(3), model)]
        found += loop(partial(with_masks, model), [2, 3], model), model.layers[0].mask
        output = model(x := batch(5))  # with the last micro-batch's mask
        set_masks(model, 4)
        return found, output.sum().backward(), x.grad

    assert_close(results(smartmoe.interleave), results(plain_loop))


def uncollected(model, index):
    set_masks(model, index)
    model(batch(index)).square().mean().backward()


def check_losses_that_are_not_collected():
    for wrap in directly, REENTRANT:
        assert_as_plain_loop(model_of("mixtral", wrap), uncollected, wrap)
    assert_as_plain_loop(model_of("mixtral"), lambda model, i: (with_masks if i == 3 else uncollected)(model, i))


def check_attached_losses():
    def attached(wrap):
        smartmoe.attach_balance_loss(model := model_of("deepseek", wrap)(), 0.3)
        return model

    for wrap in directly, REENTRANT:
        assert_as_plain_loop(partial(attached, wrap), uncollected, wrap)
        assert_as_plain_loop(partial(attached, wrap), with_masks, wrap)


@torch.no_grad()
def check_inference():
    def micro_step(model, index, collect):
        set_masks(model, index)
        return model(batch(index)), smartmoe.balance_loss(model) if collect else None

    for name in "switch", "mixtral":
        for collect in True, False:
            assert_as_plain_loop(model_of(name), partial(micro_step, collect=collect), name)


def check_backward_after_the_loop():
    def results(loop):
        model = model_of("mixtral")()
        outputs = [model(batch(9)), *loop(lambda index: model(batch(index)), range(3), model)]
        loss = smartmoe.balance_loss(model)
        gradient = torch.autograd.grad(loss, model.layers[1].gate.gate.weight, retain_graph=True)
        for output in outputs:
            output.square().mean().backward()
        return loss, gradient, [weight.grad for weight in model.parameters()]

    assert_close(results(smartmoe.interleave), results(plain_loop))
    model = model_of("mixtral", PLAIN)()
    outputs = smartmoe.interleave(lambda index: (set_masks(model, index), model(batch(index)))[1], range(3), model)
    with pytest.raises(RuntimeError, match="call backward inside the micro_step"):
        outputs[0].sum().backward()


class SetsItsLoss(BaseGate):
    def __init__(self, d_model, num_expert, world_size, top_k):
        super().__init__(num_expert, world_size)
        self.linear = nn.Linear(d_model, self.tot_expert)

    def forward(self, x):
        logits, padding = self.linear(x), padding_of(x)
        self.set_loss((logits if padding is None else logits.masked_fill(padding, 0)).square().mean())
        scores, ids = logits.softmax(-1).topk(2)
        ids = smartmoe.gates.utils.limit_by_capacity(ids, self.num_expert, self.world_size, 9)[2]  # it communicates
        self.set_loss(2 * self.loss)
        return ids, scores


class KeepsItsLoss(nn.Module):
    def __init__(self, d_model, num_expert, world_size, top_k):
        super().__init__()
        self.linear, self.terms = nn.Linear(d_model, num_expert * world_size), []

    def forward(self, x):
        logits = self.linear(x)
        self.terms.append(logits.square().mean())
        self.latest = logits.sin().mean()
        return logits.softmax(-1).topk(2)[::-1]

    def get_loss(self):
        loss = sum(self.terms) + self.latest if self.terms else None
        self.terms.clear()
        return loss


def expert(d_model):
    return nn.Sequential(nn.Linear(d_model, 6), nn.Tanh(), nn.Linear(6, d_model))


def with_module_experts(gate, seed):
    torch.manual_seed(seed)
    shared = nn.Sequential(expert(8), nn.Dropout(0.3))
    return smartmoe.FMoE(2, 8, 2, gate=gate, expert=expert, shared_experts=shared).double()


def check_gates_and_experts_of_the_program():
    for gate, wrap in (SetsItsLoss, directly), (SetsItsLoss, REENTRANT), (KeepsItsLoss, directly):
        assert_as_plain_loop(partial(Model, partial(with_module_experts, gate), wrap), with_masks, gate)


class FusedOnPairs(smartmoe.FMoE):
    """Its tokens are nested, and it computes all of its experts in one function."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(2, 8, 2, gate=GateOfPairs)
        self.experts = nn.ParameterList(torch.randn(8, 8) for _ in range(2))
        self.double()

    def expert_fn(self, pair, counts):
        rows = (pair["a"] * pair["b"]).split(counts.tolist())
        return {"y": torch.cat([each @ weight for each, weight in zip(rows, self.experts)])}

    def forward(self, x):
        return super().forward({"a": x, "b": x.cos()})["y"]


class GateOfPairs(TopKGate):
    def forward(self, pair):
        return super().forward(pair["a"])


def check_fused_experts_and_nested_tokens():
    assert_as_plain_loop(partial(Model, FusedOnPairs, PLAIN), training)


def check_ranks_with_the_same_tokens():
    def micro_step(model, index):
        set_masks(model, index)
        x = batch(index, rank=0)
        output = model(x + 1e-12 * dist.get_rank())  # as other libraries' sums over ranks may round
        (loss := output.square().mean() + smartmoe.balance_loss(model)).backward()
        return loss.detach(), x.grad

    for options in {"slice_group": dist.group.WORLD}, {"same_tokens": True}:
        assert_as_plain_loop(model_of("deepseek", PLAIN, d_shared=4, **options), micro_step, options)


def check_a_step_after_a_failure():
    def failing(model, index):
        set_masks(model, index)
        model(batch(index))
        raise KeyError(index)

    def after_failure():
        model = model_of("mixtral", REENTRANT)()
        with pytest.raises(KeyError):
            smartmoe.interleave(partial(failing, model), range(3), model)
        smartmoe.load_statistics(model)
        return model

    got = results_of(smartmoe.interleave, after_failure(), with_masks)
    assert_close(got, results_of(plain_loop, model_of("mixtral", REENTRANT)(), with_masks))


# What torch sets for the whole process.


def process_wide():
    flags = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled(), torch.is_anomaly_enabled()
    return *flags, torch.utils.checkpoint._enable_checkpoint_early_stop, torch.utils._device.CURRENT_DEVICE


@contextmanager
def other_settings():
    late_stop = torch.utils.checkpoint.set_checkpoint_early_stop(False)
    with sdpa_kernel(SDPBackend.MATH), torch.autograd.set_detect_anomaly(True), torch.device("cpu"), late_stop:
        yield


def check_settings_round_a_forward():
    def micro_step(index):
        with other_settings() if index != 1 else nullcontext():
            before, _, after = process_wide(), model(batch(index)), process_wide()
        return before, after, process_wide()

    model, before = model_of("naive")(), process_wide()
    assert smartmoe.interleave(micro_step, range(4), model) == plain_loop(micro_step, range(4))
    assert process_wide() == before


def check_cached_parametrizations():
    def normalised():
        model = model_of("naive")()
        nn.utils.parametrizations.weight_norm(model.layers[0].gate.gate)
        return model

    assert_as_plain_loop(normalised, parametrize.cached()(training))


def check_autocast_under_selective_checkpointing():
    def micro_step(model, index):
        with torch.autocast("cpu"):
            loss = model(batch(index).float()).square().mean()
        loss.backward()

    def in_float32():
        policy = partial(create_selective_checkpoint_contexts, [torch.ops.aten._to_copy.default])
        model = model_of("naive", partial(PLAIN, context_fn=policy))().float()
        del model.layers[1]  # its routing would depend on how the first has rounded
        return model

    assert_as_plain_loop(in_float32, micro_step, tolerance=0.02)


def check_a_change_of_mode_is_refused():
    def micro_step(index):
        with torch.no_grad():
            model.eval()(batch(index))
        return training(model.train(), index)

    model = model_of("naive")()
    with pytest.raises(RuntimeError, match=r"called train\(\) or eval\(\)"):
        smartmoe.interleave(micro_step, range(3), model)
    model.eval()
    smartmoe.interleave(lambda index: training(model.train(), index), range(3), model)  # all of them see the same


# Compiled code.


def check_compiled_with_checkpointing():
    def results(loop):
        torch.compiler.reset()
        model = model_of("deepseek", lambda block, x: PLAIN(block.args[0], x.sin()), d_shared=4)()
        for weight in model.parameters():
            weight.register_hook(lambda grad: 2 * grad)
        forward = torch.compile(
            lambda x: model(x).square().mean() + smartmoe.balance_loss(model), backend="aot_eager", fullgraph=True
        )

        def micro_step(model, index):
            set_masks(model, index)
            (loss := forward(x := batch(index))).backward()
            return loss.detach(), x.grad

        micro_step(model, 0)
        with torch.compiler.set_stance("fail_on_recompile"):
            return results_of(loop, model, micro_step, steps=2)

    assert_close(results(smartmoe.interleave), results(plain_loop))


@pytest.mark.parametrize("check", [check for name, check in list(globals().items()) if name.startswith("check_")])
def test_interleave(check):
    on_ranks(2, check)


# Models of transformers.


def language_model_step(model, index, collect=False, **options):
    ids = torch.randint(1, 372, (2, 6), generator=torch.Generator().manual_seed(10 * index + dist.get_rank()))
    mask = torch.arange(6) < torch.tensor([[6], [2 + index]])
    output = model(ids, attention_mask=mask.long(), labels=ids, use_cache=False, **options)
    loss = (1 + index) * output.loss + (smartmoe.balance_loss(model) if collect else 0)
    loss.backward()
    return loss.detach(), [logits.detach() for logits in getattr(output, "router_logits", None) or ()]


def language_models(folder, family):
    def load(reentrant=None, attached=False):
        torch.manual_seed(0)
        model = smartmoe.from_pretrained(folder, **({"num_experts": 4} if family == "llama" else {})).train()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if attached:
            smartmoe.attach_balance_loss(model, 0.5)
        return model

    compare = partial(assert_as_plain_loop, tolerance=1e-4, count=3)
    compare(partial(load, True), partial(language_model_step, collect=True), "collected")
    compare(partial(load, False), partial(language_model_step, output_router_logits=True), "their own")
    compare(partial(load, attached=True), language_model_step, "attached")

    @torch.no_grad()
    def inference(model, index):
        return model.eval()(torch.full((1, 5), 1 + index), torch.arange(5)[None] >= index).logits

    compare(load, inference, "inference")


@pytest.mark.parametrize("family", ["mixtral", "llama"])
def test_models_of_transformers(family, tmp_path):
    from tiny_models import tiny

    tiny(family).save_pretrained(tmp_path)
    on_ranks(2, language_models, tmp_path, family)


def adapters_switched_off(folder):
    import peft

    model = peft.get_peft_model(smartmoe.from_pretrained(folder), peft.LoraConfig(target_modules=["q_proj"]))

    def micro_step(index):
        with torch.no_grad(), model.disable_adapter():
            model(torch.full((1, 5), 1 + index))
        language_model_step(model, index)

    with pytest.raises(RuntimeError, match="switched adapters"):
        smartmoe.interleave(micro_step, range(3), model)


def test_switching_adapters_is_refused(tmp_path):
    from tiny_models import tiny

    tiny("mixtral").save_pretrained(tmp_path)
    on_ranks(2, adapters_switched_off, tmp_path)
