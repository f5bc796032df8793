"""The one place that chooses how a call runs. The first line that applies decides:

| If                                            | It runs                         | In               |
|-----------------------------------------------|---------------------------------|------------------|
| the layer has one rank                        | on that rank                    | `pipeline.py`    |
| all ranks have the same tokens                | on each rank, and is summed     | `same_tokens.py` |
| all ranks have a few tokens, and no gradients | as a decoding step              | `decode.py`      |
| anything else                                 | counted, planned and in chunks  | `pipeline.py`    |

Each of them runs in rounds if a rank would hold more than `max_rows`, and keeps its host from waiting for the device
under a `token_bound`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from smartmoe.dispatch.call import Call, Gradients, Meanwhile, Notes, Payload
from smartmoe.dispatch.decode import Decode
from smartmoe.dispatch.history import in_reentrant_forward, recomputing
from smartmoe.dispatch.measure import agreed_costs
from smartmoe.dispatch.pipeline import run_plan
from smartmoe.dispatch.same_tokens import run_on_same_tokens
from smartmoe.planner import decoding
from smartmoe.planner.choice import choose
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.plan import Plan, make_plan
from smartmoe.trace.ranges import span
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import Handshake, as_words, checksum, told_to_all


def run(call: Call) -> Tensor:
    ep_group = call.ep_group
    if call.bound and len(call.x) > call.bound:
        error = ValueError(f"{call.name} got {len(call.x)} tokens, but its token_bound is {call.bound}")
        raise ep_group.refuse(error) if ep_group else error
    if ep_group is None:
        output = run_locally(call)
    elif call.settings.same_tokens:
        with ep_group.lock:
            output = run_on_same_tokens(call, ep_group, run_locally)
    else:
        with ep_group.lock:
            call.interleaved = is_interleaved(call, ep_group)
            output = run_across_ranks(call, ep_group)
    call.meanwhile.finish()
    return output


def is_interleaved(call: Call, ep_group: ExpertGroup) -> bool:
    """A recomputation goes by the first run. Under `max_rows`, the other micro-batches' rows would count as well."""
    if recomputing():
        return call.history.interleaved
    interleaved = ep_group.may_hand_over and call.settings.overlap and not call.settings.max_rows
    if torch.is_grad_enabled() or in_reentrant_forward():
        call.history.interleaved = interleaved
    return interleaved


def run_locally(call: Call) -> Tensor:
    """This rank's experts on this rank's tokens."""
    training = call.gradients == Gradients.NEEDED
    if (rounds := rounds_for(call, len(call.x), call.keys.shape[1])) > 1:
        return run_in_rounds(call, rounds, training, run_locally)
    call.require_valid(call.keys)
    return run_plan(call, Plan(), training)


def run_across_ranks(call: Call, ep_group: ExpertGroup) -> Tensor:
    """Each rank decides for itself whether to decode. If only some of them send rows, all go on to count."""
    decode = Decode(call, ep_group) if wants_to_decode(call, ep_group) else None
    if decode and call.bound and (rounds := rounds_for(call, call.bound, call.keys.shape[1] * ep_group.size)) > 1:
        smaller = replace(call, settings=replace(call.settings, token_bound=-(-call.bound // rounds)))
        return run_in_rounds(smaller, rounds, False, partial(run_across_ranks, ep_group=ep_group))
    handshake = decode.handshake() if decode else exchange_counts(call, ep_group, call.hands_over_in_handshake)
    notes = call.hear(handshake)
    payloads = {each.payload for each in notes.values()}
    if payloads == {Payload.ROWS}:
        return (decode or Decode(call, ep_group)).finish(handshake, max(each.tokens for each in notes.values()))
    if Payload.ROWS in payloads:
        handshake = exchange_counts(call, ep_group, hand_over=False)
        notes = call.hear(handshake)
    return run_counted(call, ep_group, handshake, notes)


def wants_to_decode(call: Call, ep_group: ExpertGroup) -> bool:
    settings = call.settings
    if call.gradients >= Gradients.NEEDED or ep_group.overheard or not call.experts.row_wise:
        return False
    costs = None if settings.chunks or settings.max_rows else ep_group.costs.get(call.kind)
    return bool(call.bound or (costs and decoding.suits(costs, ep_group.size, *call.keys.shape)))


def exchange_counts(call: Call, ep_group: ExpertGroup, hand_over: bool) -> Handshake:
    settings, experts = call.settings, call.experts
    with span("count exchange"):
        slices = slices_for(ep_group.size, settings.chunks)
        row = count_tokens(call.keys, call.placement, ep_group.nodes, call.rank, slices)
        anatomy = experts.interchangeable() if settings.shadow else None
        size = sum(p.numel() for p in experts.parameters) * call.x.element_size() // max(1, experts.count)
        notes = call.notes(Payload.COUNTS, size, 0 if anatomy is None else 1 + checksum(anatomy))
        meanwhile = None if call.x.is_cpu else partial(work_without_counts, call, ep_group)
        return ep_group.handshake(
            call.name, call.subject(), notes, as_words(row), meanwhile=meanwhile, hand_over=hand_over
        )


def work_without_counts(call: Call, ep_group: ExpertGroup) -> None:
    """Keeps a GPU busy while its host waits for the counts and plans.

    Between nodes, or with chunks by request, the shared experts are worth more at the end, where they hide a combine.
    """
    _ = call.weights  # autocast's copies
    if call.settings.overlap and len(ep_group.nodes) == 1 and not call.settings.chunks:
        call.meanwhile.run()


def run_counted(call: Call, ep_group: ExpertGroup, handshake: Handshake, notes: dict[int, Notes]) -> Tensor:
    settings, table = call.settings, handshake.table.view("int32")
    token_counts = TokenCounts(table, call.placement, ep_group.nodes, slices_for(ep_group.size, settings.chunks))
    call.check_keys(token_counts.extremes.tolist())
    training = agree_on_backward(call, notes)
    costs = call.history.costs = agreed_costs(call, ep_group, notes)
    has_backward = any(each.gradients >= Gradients.NEEDED for each in notes.values())
    row_wise = all(each.row_wise for each in notes.values())
    if call.interleaved:
        costs = replace(costs, interleaved=True)
    choice = choose(token_counts, costs, has_backward, settings.chunks, settings.overlap and row_wise)
    busiest = int(choice.work.max())
    limit = None if any(each.mixes_rows for each in notes.values()) else settings.max_rows
    if limit and busiest > limit and max(each.tokens for each in notes.values()) > 1:
        return run_in_rounds(call, -(-busiest // limit), training, partial(run_across_ranks, ep_group=ep_group))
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


def rounds_for(call: Call, tokens: int, slots_per_token: int) -> int:
    """How many rounds keep to `max_rows` however the tokens are routed. A round holds at least one token."""
    limit = call.settings.max_rows
    return -(-tokens // max(1, limit // slots_per_token)) if limit and not call.experts.mixes_rows else 1


def run_in_rounds(call: Call, rounds: int, training: bool, run_round: Callable[[Call], Tensor]) -> Tensor:
    """A share of the tokens at a time. Backward computes each round again, so that no two are in memory at once."""

    def one_round(x: Tensor, keys: Tensor, scores: Tensor) -> Tensor:
        return run_round(replace(call, x=x, keys=keys, scores=scores, meanwhile=Meanwhile(None)))

    sizes = [(len(call.x) + each) // rounds for each in range(rounds)]
    shares = zip(call.x.split(sizes), call.keys.split(sizes), call.scores.split(sizes))
    return torch.cat(
        [checkpoint(one_round, *share, use_reentrant=False) if training else one_round(*share) for share in shares]
    )
