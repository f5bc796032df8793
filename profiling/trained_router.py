"""How uneven is a really trained router's load, and how much of that do shadowing and rebalancing remove?

Records a Hugging Face MoE model's routing on real text, and gives it to the real planner for a described cluster.
Placements are chosen on one half of the text and judged on the other. Loads are counted; nothing here is timed.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from smartmoe.planner.arrange import proposals
from smartmoe.planner.choice import Choice, choose
from smartmoe.planner.costs import Costs, Speed
from smartmoe.planner.counts import TokenCounts
from smartmoe.planner.placement import Placement
from smartmoe.planner.simulate import count_table
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes

PASSAGE = 128  # tokens


def record(name: str, passages: int) -> tuple[list[Tensor], int, int, int]:
    """Each layer's keys `[passages, PASSAGE, k]`, the number of experts, and the bytes of one and of a row."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    texts = [tokenizer(text[:2000]).input_ids[:PASSAGE] for text in topics.values()]
    routing: list[Tensor] = []
    stacks = [module for module in model.modules() if hasattr(module, "gate_up_proj")]
    for stack in stacks:
        stack.register_forward_pre_hook(lambda _, args: routing.append(args[1].view(passages, PASSAGE, -1) + 1))
    with torch.no_grad():
        model.base_model(torch.tensor([text for text in texts if len(text) == PASSAGE][:passages]))
    experts = len(stacks[0].gate_up_proj)
    return routing, experts, 2 * sum(p.numel() for p in stacks[0].parameters()) // experts, 2 * model.config.hidden_size


def loads(keys: Tensor, experts: int, ranks: int, tokens: int, costs: Costs) -> list[float]:
    """The busiest rank's load over the mean: with no remedy, with shadowing, with moved experts, and with both."""
    nodes, plain = Nodes([rank // 8 for rank in range(ranks)]), Placement.contiguous(experts, ranks)
    past, future = keys[::2], keys[1::2]

    def plan(keys: Tensor, placement: Placement, shadow: bool) -> Choice:
        table, slices = count_table([part.flatten(0, 1) for part in keys.chunk(ranks)], tokens, placement, nodes)
        return choose(TokenCounts(table, placement, nodes, slices), costs, True, None, shadow)

    chosen = torch.zeros(past[..., 0].numel(), experts + 1).scatter_(1, past.flatten(0, 1), 1)[:, 1:]
    pairs = (chosen.T @ chosen).double().numpy()
    best = min([plain, *proposals(plain, nodes, pairs.diagonal(), pairs)], key=lambda p: plan(past, p, True).seconds)
    return [plan(future, placement, shadow).imbalance for placement in (plain, best) for shadow in (False, True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--tokens", type=int, default=8192, help="on each rank of the described cluster")
    args = parser.parse_args()
    routing, experts, expert_bytes, row_bytes = record(args.model, 64)
    speed = Speed(expert_bytes / 2.5e12, expert_bytes / 5e14)  # the defaults of `smartmoe simulate`
    print("The busiest rank's load over the mean, averaged over the layers, and in the worst layer")
    for ranks in args.ranks:
        costs = Costs(Link(2e-5, 5e10 if ranks > 8 else 3e11, 3e11), speed, row_bytes, expert_bytes)
        table = np.array([loads(keys, experts, ranks, args.tokens, costs) for keys in routing])
        columns = zip(("no remedy", "shadowing", "moving", "both"), table.mean(0), table.max(0))
        print(f"{ranks} ranks:", ", ".join(f"{name} {mean:.2f} ({worst:.2f})" for name, mean, worst in columns))


if __name__ == "__main__":
    main()
