"""FastMoE's gates against their definitions, written out token by token."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch.testing import assert_close

from smartmoe import gates
from smartmoe.gates.utils import limit_by_capacity


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def admit(ids_by_rank, free):
    """Lower ranks first, then earlier columns, then earlier tokens."""
    free, kept = list(free), [ids.clone() for ids in ids_by_rank]
    for ids in kept:
        for column in ids.T:
            for token, expert in enumerate(column.tolist()):
                if expert >= 0 and free[expert]:
                    free[expert] -= 1
                else:
                    column[token] = -1
    return kept


def gshard_loss(logits, local):
    share = F.one_hot(logits.argmax(1), logits.shape[1]).float().mean(0)
    return local**2 * (share * logits.softmax(1).mean(0)).mean()


def by_merit(ids, scores):
    return ids.gather(1, scores.argsort(1, descending=True))


def test_naive_gate():
    gate, x = gates.NaiveGate(8, 3, 2, top_k=3), torch.randn(9, 8)
    ids, scores, logits = gate(x, return_all_scores=True)
    assert torch.equal(logits, gate.gate(x)) and torch.equal(by_merit(ids, scores), logits.topk(3).indices)
    assert torch.equal(scores, logits.gather(1, ids).softmax(1))
    assert gate.has_loss and gate.get_loss(clear=False) is gate.loss
    loss = gate.get_loss()
    assert loss.tolist() == [0] and loss.requires_grad and not gate.has_loss and gate.get_loss() is None


@pytest.mark.parametrize("experts, k", [(5, 2), (5, 1), (3, 3), (1, 1)])
def test_noisy_gate(experts, k):
    gate, x = gates.NoisyGate(8, experts, 1, k).double(), torch.randn(11, 8).double()
    torch.manual_seed(1)
    ids, scores = gate(x)
    torch.manual_seed(1)
    clean, spread = x @ gate.w_gate, F.softplus(x @ gate.w_noise) + 0.01
    noisy = clean + spread * torch.randn_like(clean)
    assert torch.equal(ids, noisy.topk(k).indices)
    assert_close(scores, noisy.topk(k).values.softmax(1))
    importance, load = torch.zeros(experts).double(), torch.zeros(experts).double()
    for token in range(11):
        importance[ids[token]] += scores[token]
        for e in range(experts):
            rivals = sorted(noisy[token, torch.arange(experts) != e].tolist(), reverse=True) + [-math.inf]
            load[e] += 0.5 + 0.5 * torch.erf((clean[token, e] - rivals[k - 1]) / spread[token, e] / 2**0.5)
    want = sum(v.var() / v.mean() ** 2 for v in (importance, load)) if experts > 1 else 0 * load[0]
    assert_close(gate.get_loss(), want)


def test_gshard_gate():
    gate, x = gates.GShardGate(8, 3, 2, capacity=(0.7, 9), random_routing=False), torch.randn(40, 8)
    ids, scores = gate(x)
    logits = gate.gate(x)
    assert torch.equal(scores, logits.topk(2, sorted=False).values.softmax(1))
    assert torch.equal(by_merit(ids, scores), admit([logits.topk(2).indices], [28 * 2 // 6] * 6)[0])
    assert_close(gate.get_loss(), gshard_loss(logits, 3))
    assert (ids < 0).any() and (gate.eval()(x)[0] >= 0).all()


def test_random_routing_keeps_a_second_choice_by_twice_its_score():
    gate = gates.GShardGate(2, 2, 1, capacity=(9, 9), gate_bias=False)
    gate.gate.weight.data = torch.eye(2)
    for x in torch.tensor([[0.8, 0.2], [0.2, 0.8]]).log():
        kept = (by_merit(*gate(x.expand(5000, 2))) >= 0).float().mean(0)
        assert kept[0] == 1 and abs(kept[1] - 0.4) < 0.03


def test_switch_gate():
    gate, x = gates.SwitchGate(8, 4, 1, capacity=(0.8, 9)), torch.randn(50, 8)
    torch.manual_seed(1)
    ids, scores = gate(x)
    torch.manual_seed(1)
    chances = (gate.gate(x) + (torch.rand(50, 4) * 2 * 0.1 + 1 - 0.1)).softmax(1)
    assert torch.equal(scores, chances.amax(1, keepdim=True))
    assert torch.equal(ids, admit([chances.argmax(1, keepdim=True)], [10] * 4)[0])
    kept = ids[ids >= 0]
    assert_close(gate.get_loss(), 4 * (kept.bincount(minlength=4) * chances.sum(0)).sum() / len(kept) ** 2)


def test_zero_gate():
    ids, scores = gates.ZeroGate(None, 2, 2, top_k=4)(torch.randn(3, 8))
    assert ids.tolist() == [[0] * 4] * 3 and scores.tolist() == [[0.25] * 4] * 3


@pytest.mark.parametrize("local, fraction", [(2, 0.2), (2, 0.0), (2, 0.99), (1, 0.2)])
def test_faster_gate(monkeypatch, local, fraction):
    monkeypatch.setenv("FMOE_TOPO_GPUS_PER_NODE", str(local))
    monkeypatch.setenv("FMOE_TOPO_OUTGOING_FRACTION", str(fraction))
    gate, x = gates.gen_faster_gate(local)(8, local, 4), torch.randn(30, 8)
    ids, scores = gate(x)
    logits, near = gate.gate(x), range(local**2, 2 * local**2)
    want = logits.topk(2).indices.tolist()
    leaving = sorted((t for t in range(30) if want[t][0] not in near), key=lambda t: -logits[t].max())
    if len(leaving) >= int(30 * fraction):
        for token in range(30):
            first, second, *_ = *sorted(near, key=lambda e: -logits[token, e]), -1
            want[token] = [first, want[token][0] if token in leaving[: int(30 * fraction)] else second]
    assert ids.tolist() == want
    assert_close(scores, F.pad(logits, (0, 1), value=-math.inf)[torch.arange(30)[:, None], ids].softmax(1))
    assert_close(gate.get_loss(), gshard_loss(logits, local))


def swiped(ids_by_rank, free, local):
    free, moved = list(free), [ids.clone() for ids in ids_by_rank]
    for slot in range(moved[0].shape[1]):
        refused = []
        for ids in moved:
            for row in ids:
                if free[row[slot] // local]:
                    free[row[slot] // local] -= 1
                else:
                    refused.append(row)
        for row in refused:
            taker = next(rank for rank, left in enumerate(free) if left)
            free[taker] -= 1
            row[slot] = taker * local + slot % local
    return moved


def check_shared_capacities():
    me = dist.get_rank()
    for sizes in [12, 12, 12], [20, 3, 9], [15, 0, 6]:
        batches = [torch.randn(size, 8) + 1 for size in sizes]
        served = [size or max(sizes) for size in sizes]

        gate = gates.DCGate(8, 2, 3, capacity=(0.3, 9), random_routing=False)
        want = admit(
            [gate.gate(x).topk(2).indices for x in batches], [math.ceil(0.3 * served[e // 2]) for e in range(6)]
        )
        assert torch.equal(by_merit(*gate(batches[me])), want[me])

        gate = gates.SwitchGate(8, 2, 3, capacity=(9, 0.5)).eval()
        want = admit([gate.gate(x).topk(1).indices for x in batches], [math.ceil(served[e // 2] / 4) for e in range(6)])
        assert torch.equal(gate(batches[me])[0], want[me]) and gate.get_loss().isfinite()

        gate = gates.SwipeGate(8, 2, 3, top_k=3)
        wishes = [gate.gate(x).topk(3).indices for x in batches]
        ids, scores = gate(batches[me])
        assert torch.equal(ids, swiped(wishes, [3 * size for size in served], 2)[me])
        assert_close(scores, gate.gate(batches[me]).gather(1, ids).softmax(1))
        assert torch.equal(gate.eval()(batches[me])[0], wishes[me]) and gate.get_loss() is None

        want = swiped([ids[:, :1] for ids in wishes], [13] * 3, 2)
        ids, left = gate.swipe_once(wishes[me][:, 0], torch.tensor(13), 0)
        assert torch.equal(ids, want[me][:, 0]) and left == 13 - (torch.cat(want) // 2 == me).sum()

        wishes = [torch.randint(-1, 6, (size, 2)) for size in sizes]
        want = admit(wishes, [0, 0, 3, 3, 6, 6])
        sent, received, ids = limit_by_capacity(wishes[me], 2, 3, 3 * me)
        table = torch.stack([kept[kept >= 0].bincount(minlength=6) for kept in want])
        assert torch.equal(ids, want[me]) and torch.equal(sent, table[me])
        assert torch.equal(received, table[:, 2 * me : 2 * me + 2].flatten())


def test_gates_that_share_a_capacity_between_senders():
    on_ranks(3, check_shared_capacities)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: gates.NaiveGate(8, 2, 1, 3), "top_k is 3"),
        (lambda: gates.NoisyGate(8, 2, 1, 0), "top_k is 0"),
        (lambda: gates.SwitchGate(8, 2, 1, 2), "SwitchGate needs top_k=1"),
        (lambda: gates.DCGate(8, 2, 1, 1), "DCGate needs top_k=2"),
        (lambda: gates.GShardGate(8, 2, 1, capacity=1.2), "two positive factors"),
        (lambda: gates.FasterGate(8, 2, 8, node_rank=1), "no node 1"),
        (lambda: gates.TopKGate(8, 6, 1, groups=4), "4 equal groups of 6"),
        (lambda: gates.TopKGate(8, 6, 1, 3, groups=3, top_groups=1), "top_k is 3"),
        (lambda: gates.TopKGate(8, 6, 1, score="relu"), "'relu'"),
        (lambda: gates.TopKGate(8, 6, 1, bias_rate=-1), "negative"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("FMOE_TOPO_OUTGOING_FRACTION", "14%")
    with pytest.raises(ValueError, match="FMOE_TOPO_OUTGOING_FRACTION='14%'"):
        gates.FasterGate(8, 2, 2, 0)
