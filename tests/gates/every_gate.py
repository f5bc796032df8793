"""Every gate, layers built on them, and what to compare those with."""

from functools import partial

import torch
import torch.distributed as dist
from torch.testing import assert_close

from smartmoe import FMoETransformerMLP, gates
from smartmoe.experts.reference import per_token

TIGHT = (0.5, 0.5)
DEEPSEEK = partial(gates.TopKGate, score="sigmoid", groups=2, top_groups=1, scale=2.5, bias_rate=0.01, z_weight=0.1)

# name: (gate, top_k)
GATES = {
    "naive": (gates.NaiveGate, 2),
    "noisy": (gates.NoisyGate, 2),
    "gshard": (partial(gates.GShardGate, capacity=TIGHT), 2),
    "dc": (partial(gates.DCGate, capacity=TIGHT), 2),
    "switch": (partial(gates.SwitchGate, capacity=TIGHT), 1),
    "swipe": (gates.SwipeGate, 2),
    "zero": (gates.ZeroGate, 2),
    "faster": (gates.gen_faster_gate(0), 2),
    "mixtral": (gates.TopKGate, 2),
    "deepseek": (DEEPSEEK, 2),
}


def build_gate(name, num_expert=4, world_size=1):
    gate, top_k = GATES[name]
    return gate(8, num_expert, world_size, top_k)


def build_layer(name, world_size=2, seed=0, **options):
    """Four experts in all, whose weights do not depend on `world_size`."""
    torch.manual_seed(seed)
    gate, top_k = GATES[name]
    return FMoETransformerMLP(4 // world_size, 8, 16, world_size=world_size, gate=gate, top_k=top_k, **options).double()


def by_hand(whole, x, ids, scores):
    """The output of a layer that holds all experts, one token at a time."""
    counts = torch.eye(whole.num_expert, dtype=torch.int64)
    return per_token([lambda rows, e=e: whole.expert_fn(rows, e * len(rows)) for e in counts], x, ids, scores)


def tokens(count, seed):
    return torch.randn(count, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def assert_gradients_of_one_process(layer, whole):
    """Dense gradients are averaged over the ranks, as any wrapper would. The experts' are right as they are."""
    wanted = {name: weight.grad for name, weight in whole.named_parameters()}
    for name, weight in layer.named_parameters():
        got = weight.grad.clone()
        if name.startswith("experts."):
            want = wanted[name].chunk(layer.world_size)[layer.rank]
        else:
            dist.all_reduce(got)
            got, want = got / dist.get_world_size(), wanted[name]
        assert_close(got, want, msg=lambda text, name=name: f"{name}: {text}")
