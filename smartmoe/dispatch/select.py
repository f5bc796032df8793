"""From a call to its output: meet the other ranks, agree on a plan, and run it."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from smartmoe.dispatch import decode
from smartmoe.dispatch.call import Call, Gradients, Notes, Payload
from smartmoe.dispatch.measure import agreed_costs
from smartmoe.dispatch.pipeline import run_plan
from smartmoe.planner import decoding
from smartmoe.planner.choice import choose
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.plan import Plan, make_plan
from smartmoe.trace.ranges import span
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import Handshake, as_words, checksum, told_to_all


def run(call: Call) -> Tensor:
    ep_group = call.ep_group
    if ep_group is None:
        return run_alone(call)
    small = try_decode(call, ep_group)
    handshake = small.handshake() if small else exchange_counts(call, ep_group)
    notes = call.hear(handshake).values()
    payloads = {each.payload for each in notes}
    if payloads == {Payload.ROWS}:
        return (small or decode.Decode(call, ep_group)).finish(handshake, max(each.tokens for each in notes))
    if Payload.ROWS in payloads:  # the ranks that sent rows have now learned that they must count
        handshake = exchange_counts(call, ep_group)
    return run_counted(call, ep_group, handshake)


def run_alone(call: Call) -> Tensor:
    limit, (tokens, top_k) = call.settings.max_rows, call.keys.shape
    training = call.gradients == Gradients.NEEDED
    if limit and tokens * top_k > limit and tokens > 1 and not call.experts.mixes_rows:
        return run_in_rounds(call, -(-tokens // max(1, limit // top_k)), training)
    call.require_valid(call.keys)
    return run_plan(call, Plan(), training)


def try_decode(call: Call, ep_group: ExpertGroup) -> decode.Decode | None:
    """Each rank decides for itself. If only some of them send rows, all go on to count."""
    settings, tokens = call.settings, len(call.x)
    if call.gradients >= Gradients.NEEDED or ep_group.overheard or not call.experts.row_wise:
        return None
    if bound := settings.token_bound:
        if tokens > bound:
            ep_group.refuse(ValueError(f"{call.name} got {tokens} tokens, but its token_bound is {bound}"))
        return decode.Decode(call, ep_group)
    costs = None if settings.chunks or settings.max_rows else ep_group.costs.get(call.kind)
    return decode.Decode(call, ep_group) if costs and decoding.suits(costs, ep_group.size, *call.keys.shape) else None


def exchange_counts(call: Call, ep_group: ExpertGroup) -> Handshake:
    settings, experts = call.settings, call.experts
    with span("count exchange"):
        row = count_tokens(
            call.keys, call.placement, ep_group.nodes, call.rank, slices_for(ep_group.size, settings.chunks)
        )
        anatomy = experts.interchangeable() if settings.shadow else None
        size = sum(p.numel() for p in experts.parameters) * call.x.element_size() // max(1, experts.count)
        notes = call.notes(Payload.COUNTS, size, 0 if anatomy is None else 1 + checksum(anatomy))
        return ep_group.handshake(call.name, call.subject(), notes, as_words(row))


def run_counted(call: Call, ep_group: ExpertGroup, handshake: Handshake) -> Tensor:
    settings, notes = call.settings, call.hear(handshake)
    table = handshake.table.view("int32")
    token_counts = TokenCounts(table, call.placement, ep_group.nodes, slices_for(ep_group.size, settings.chunks))
    call.check_keys(token_counts.extremes.tolist())
    training = agree_on_backward(call, notes)
    costs = call.history.costs = agreed_costs(call, ep_group, notes)
    has_backward = any(each.gradients >= Gradients.NEEDED for each in notes.values())
    row_wise = all(each.row_wise for each in notes.values())
    choice = choose(token_counts, costs, has_backward, settings.chunks, settings.overlap and row_wise)
    busiest = int(choice.work.max())
    limit = None if any(each.mixes_rows for each in notes.values()) else settings.max_rows
    if limit and busiest > limit and max(each.tokens for each in notes.values()) > 1:
        return run_in_rounds(call, -(-busiest // limit), training)
    return run_plan(call, make_plan(token_counts, choice, costs, call.rank), training)


def agree_on_backward(call: Call, notes: dict[int, Notes]) -> bool:
    """If any rank needs a backward, all of them build one."""
    modes = [
        notes[rank].gradients if rank in notes else Gradients.DISABLED for rank in range(call.placement.world_size)
    ]
    lacking = [rank for rank, mode in enumerate(modes) if mode in (Gradients.DISABLED, Gradients.LATER)]
    if Gradients.NEEDED in modes and lacking:
        needs = modes.index(Gradients.NEEDED)
        problem = f"rank {needs} needs gradients, but rank {lacking[0]} runs under torch.no_grad() or is only serving"
        raise told_to_all(ValueError(f"the ranks disagree in {call.name}: {problem}"))
    return Gradients.NEEDED in modes


def run_in_rounds(call: Call, rounds: int, training: bool) -> Tensor:
    """A share of the tokens at a time. Backward computes each round again, so that no two are in memory at once."""

    def one_round(x: Tensor, keys: Tensor, scores: Tensor) -> Tensor:
        return run(replace(call, x=x, keys=keys, scores=scores, meanwhile=None))

    sizes = [(len(call.x) + each) // rounds for each in range(rounds)]
    shares = zip(call.x.split(sizes), call.keys.split(sizes), call.scores.split(sizes))
    outputs = [
        checkpoint(one_round, *share, use_reentrant=False) if training else one_round(*share) for share in shares
    ]
    if interrupted := call.try_meanwhile():
        raise interrupted
    return torch.cat(outputs)
