"""Time the making of one rank's plan, from the count table on the host, for a large cluster."""

import argparse
import statistics
import timeit

from smartmoe.planner.choice import choose
from smartmoe.planner.costs import Costs, Speed
from smartmoe.planner.counts import TokenCounts
from smartmoe.planner.overheads import gpu_overheads
from smartmoe.planner.placement import Placement
from smartmoe.planner.plan import make_plan
from smartmoe.planner.simulate import Workload, count_table
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes


def milliseconds(ranks: int, experts: int, skew: float) -> float:
    work = Workload(8192, 4096, 1024, experts, 8, gated=True, skew=skew)
    placement, nodes = Placement.contiguous(experts, ranks), Nodes([rank // 8 for rank in range(ranks)])
    table, slices = count_table([work.route(rank) for rank in range(ranks)], work.tokens, placement, nodes)
    costs = Costs(Link(2e-5, 5e10, 3e11), Speed(1e-5, 5e-8), 2 * work.d_model, work.expert_bytes, True, gpu_overheads())

    def plan() -> None:
        token_counts = TokenCounts(table, placement, nodes, slices)
        make_plan(token_counts, choose(token_counts, costs, True, None, True), costs, 0)

    return 1e3 * statistics.median(timeit.repeat(plan, number=1, repeat=101))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--experts", type=int, default=256)
    args = parser.parse_args()
    for name, skew in ("even routing", 0), ("one hot expert", 3):
        print(f"{name}: {milliseconds(args.ranks, args.experts, skew):.2f} ms")
