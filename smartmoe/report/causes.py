"""Why communication is exposed, and what to do. Each rule estimates the exposed time that it accounts for."""

from collections import Counter
from collections.abc import Callable, Iterable
from statistics import mean
from typing import NamedTuple

import numpy as np

from smartmoe.report.events import LAST_NS, NONE, groups
from smartmoe.report.figures import Figures, Part, chunks_by_pass
from smartmoe.report.intervals import Intervals
from smartmoe.report.outlook import Outlook
from smartmoe.report.runs import Run
from smartmoe.report.timeline import Timeline, is_count_exchange
from smartmoe.trace.labels import OVERLAP_OFF

WELL_HIDDEN = 0.9  # above this share, nothing needs explaining
WORTH_NAMING = 0.1  # of the exposed time
NEVER_HIDDEN = 0.95  # exposed at least this much, a transfer takes turns with compute
IMBALANCED = 1.15  # the slowest device's compute over the mean
QUEUED = 0.25  # of the time, above which a rank that is ready to run but has no core is short of CPU
WORTH_DOING, WORTH_INTERLEAVING = 0.03, 0.05  # of a step
MOST_ADVICE = 3


class Cause(NamedTuple):
    kind: str
    cost: float  # ns of exposed time on the mean device; two causes can share the same time
    finding: str
    advice: str


def causes(run: Run) -> list[Cause]:
    """The likely causes, costliest first."""
    crowded = short_of_cpu(run)
    if not crowded and all(total.exposed < (1 - WELL_HIDDEN) * total.comm for total in run.totals):
        return []
    rules = default_stream, host_sync, one_chunk, imbalance, slow_link, count_exchange, outside_layers
    least = WORTH_NAMING * _exposed(run)
    found = [cause for rule in rules if (cause := rule(run)) and cause.cost > least]
    if crowded:  # a rank that is late for want of a core looks like these two
        found = [each for each in found if each.kind not in ("slow link", "count exchange") or each.cost > crowded.cost]
        found.append(crowded)
    # Every pipeline has a ramp, so it is news only on its own, or where the user can lengthen the pipeline.
    if (not found or (run.step and run.step.interleaved)) and (ends := ramp(run)).cost > least:
        found.append(ends)
    return sorted(found, key=lambda cause: -cause.cost)


def advice(run: Run, found: list[Cause]) -> list[Cause]:
    """The few things that are worth doing next, with their costs for one step if the trace has steps."""
    step = run.step
    if step is None:
        return found
    crowded = short_of_cpu(run)
    # Taking turns costs CPU time, and cutting a batch in two doubles the layers' fixed costs.
    least = WORTH_INTERLEAVING * (2 if crowded else 1) * (2 if step.micro_batches == 1 else 1)
    worth = [plain_loop(step)] if step.interleave_saves >= least * step.time else []
    schedule_gains = 0 if crowded or (worth and not _overlap_is_off(run)) else step.hiding_saves
    for cause in found:
        cost = cause.cost * step.exposed / max(1, _exposed(run))
        worth.append(cause._replace(cost=min(cost, schedule_gains) if cause.kind in ("one chunk", "ramp") else cost))
    worth = [cause for cause in worth if cause.cost >= WORTH_DOING * step.time]
    return sorted(worth, key=lambda cause: -cause.cost)[:MOST_ADVICE]


def plain_loop(step: Outlook) -> Cause:
    finding = "Nothing else computes while a layer waits for the link."
    advice = "Run the" if step.micro_batches > 1 else "Cut the batch in two, and run these"
    advice += " micro-batches with smartmoe.interleave(micro_step, micro_batches, model). "
    advice += f"That should save about {step.interleave_saves / step.time:.0%} of the step."
    return Cause("plain loop", step.interleave_saves, finding, advice)


def short_of_cpu(run: Run) -> Cause | None:
    if not (run.cores and run.step):
        return None
    (queued, idle), step = run.cores, run.step
    if run.lines[0].device is None:  # the cores may also be too busy with the transfers to compute beside them
        short = queued >= QUEUED or step.exposed > max(2 * idle, WORTH_DOING) * step.time
    else:  # a late host matters only if its GPU runs out of work
        short = queued >= QUEUED and step.compute + step.exposed < (1 - WORTH_DOING) * step.time
    if not short:
        return None
    finding = f"The cores are {1 - idle:.0%} busy, and a rank that is ready waits for one {queued:.0%} of the time. "
    finding += "Transfers look slow because they, or the ranks at their other end, need a core too."
    advice = "Give each rank a core for each of its threads and one for its transfers, or run fewer ranks on a host. "
    advice += "Then record again."
    lost = max(queued * step.compute, step.exposed - run.spare * step.time)
    return Cause("short of CPU", _in_all_steps(run, step, lost), finding, advice)


def _exposed(run: Run) -> float:
    return mean(total.exposed for total in run.totals)


def _in_all_steps(run: Run, step: Outlook, time: float) -> float:
    """Scales a part of one step's exposed time up to the whole trace."""
    return _exposed(run) * min(1, time / max(1, step.exposed))


def _cost(run: Run, blamed: Callable[[Timeline], np.ndarray]) -> float:
    return mean(line.exposed(line.comm[blamed(line)]) for line in run.lines)


def _has_layers(run: Run) -> bool:
    return any(part.layer is not None for part in run.parts)


def _overlap_is_off(run: Run) -> bool:
    return len(run.lines[0].ranges_named(OVERLAP_OFF)) > 0


def _takes_turns(line: Timeline, comm: np.ndarray) -> bool:
    return line.exposed(comm) >= NEVER_HIDDEN * Intervals.of(comm).length


def _shares_stream(line: Timeline) -> np.ndarray:
    """The transfers whose stream also carries a good part of the compute."""
    if line.device is None:
        return np.zeros(len(line.comm), bool)
    busy = {stream: Intervals.of(line.compute[own]).length for stream, own in groups(line.compute["stream"])}
    return np.isin(line.comm["stream"], [stream for stream, time in busy.items() if time > line.computing.length / 4])


def _tied_to_default_stream(line: Timeline) -> np.ndarray:
    """The transfers that take turns with compute because one of the two is on the default stream."""
    kinds = {stream: kind for (process, stream), kind in line.trace.streams.items() if process == line.process}
    compute = {kinds.get(stream) for stream in np.unique(line.compute["stream"]).tolist()}
    tied = np.zeros(len(line.comm), bool)
    for stream, own in groups(line.comm["stream"]):
        opposite = {"default": "blocking", "blocking": "default"}.get(kinds.get(stream, ""))
        tied[own] = opposite is not None and opposite in compute and _takes_turns(line, line.comm[own])
    return tied


def default_stream(run: Run) -> Cause:
    shared, tied = _cost(run, _shares_stream), _cost(run, _tied_to_default_stream)
    if shared >= tied:
        finding = "Transfers are queued on the stream that also runs the compute, so the two take turns."
    else:
        finding = "Work is on the default stream, which takes turns with every stream that was not made non-blocking."
    advice = (
        "Give communication a stream of its own, made with cudaStreamNonBlocking, and order the two with events. "
        "torch.distributed does so for calls with async_op=True."
    )
    return Cause("default stream", max(shared, tied), finding, advice)


def _stray_syncs(line: Timeline) -> np.ndarray:
    """The syncs inside a layer, other than the one that its count exchange needs."""
    return line.syncs[(line.pass_of(line.syncs) != NONE) & ~line.launched_in(line.syncs, is_count_exchange)]


def _stalled_by_sync(line: Timeline) -> np.ndarray:
    """The transfers of a pass with a stray sync, and others that the host waited for before it queued more compute."""
    syncs = line.syncs[np.argsort(line.syncs["start"])]
    launches = np.sort(line.compute["launch"])
    next_launch = np.r_[launches, LAST_NS][np.searchsorted(launches, line.comm["launch"], side="right")]
    next_sync = np.searchsorted(syncs["start"], line.comm["launch"])
    awaited = np.r_[syncs["start"], LAST_NS][next_sync] < next_launch
    awaited &= (np.r_[syncs["end"], 0][next_sync] > line.comm["start"]) & (line.comm["thread"] != NONE)
    return np.where(line.comm_pass == NONE, awaited, np.isin(line.comm_pass, line.pass_of(_stray_syncs(line))))


def host_sync(run: Run) -> Cause:
    places: Counter[str] = Counter()
    for line in run.lines:
        strays = _stray_syncs(line)
        for call, place in zip(strays["name"].tolist(), line.range_of(strays).tolist()):
            places[f"{line.trace.names[call].partition('_')[0]} in '{line.trace.labels[place].name}'"] += 1
    where = "after it starts a transfer, before it queues more compute"
    if places:
        where = "inside the pipeline: " + ", ".join(f"{place} ({n} times)" for place, n in places.most_common(3))
    advice = "Remove .item(), .cpu(), .tolist(), nonzero() and boolean indexing there, and unset CUDA_LAUNCH_BLOCKING."
    return Cause("host sync", _cost(run, _stalled_by_sync), f"The host waits for the GPU {where}.", advice)


def _in_one_chunk(line: Timeline) -> np.ndarray:
    """Interleaved micro-batches are left out, since they hide each other's transfers."""
    return np.r_[(chunks_by_pass(line)[:-1] == 1) & (line.micro_batch_of_pass == NONE), False][line.comm_pass]


def _runs_alone(line: Timeline) -> np.ndarray:
    """The transfers that nothing runs beside, although streams and host would allow it."""
    start, end = line.comm["start"], line.comm["end"]
    alone = line.computing.covers(start, end) <= (1 - NEVER_HIDDEN) * (end - start)
    return alone & ~_shares_stream(line) & ~_stalled_by_sync(line)


def one_chunk(run: Run) -> Cause:
    if not _has_layers(run):
        finding = "Transfers run with no compute beside them, as when the next step needs the whole of one."
        advice = "Split the data into chunks, and compute on one while the next travels."
        return Cause("one chunk", _cost(run, _runs_alone), finding, advice)
    finding = "Layers send their tokens in one chunk, so the experts wait for all of the dispatch."
    advice = "Remove overlap=False from the layers."
    if not _overlap_is_off(run):
        advice = "Unless you set chunks=1, more chunks would cost more than they hide. A larger batch changes that."
    return Cause("one chunk", _cost(run, _in_one_chunk), finding, advice)


def _excess(figures: Iterable[Figures]) -> float:
    """How long the mean device waits for the slowest."""
    computes, exposed = zip(*((each.compute, each.exposed) for each in figures))
    return min(max(computes) - mean(computes), mean(exposed)) if max(computes) > IMBALANCED * mean(computes) else 0


def _compared(run: Run) -> dict[str, dict[str, Figures]]:
    """The stretches in which the devices work in step: each layer's pass, or else the whole trace."""
    if _has_layers(run):
        return {run.describe(part): figures for part, figures in run.parts.items() if part.layer is not None}
    return {"this trace": {line.name: total for line, total in zip(run.lines, run.totals)}}


def imbalance(run: Run) -> Cause | None:
    compared = _compared(run)
    excess = {where: _excess(figures.values()) for where, figures in compared.items()}
    worst = max(excess, key=excess.__getitem__)
    if not excess[worst]:
        return None
    figures = compared[worst]
    name = max(figures, key=lambda name: figures[name].compute)
    ratio = figures[name].compute / mean(each.compute for each in figures.values())
    finding = f"In {worst}, {name} computes {ratio:.2f} times as long as the mean, and the others wait for it."
    advice = "Even out the work between the ranks."
    if slots := mean(each.slots for each in figures.values()):
        finding += f" It serves {figures[name].slots / slots:.2f} times the mean number of tokens."
        advice = "Leave shadowing on, add the gate's balance loss, or move experts with smartmoe.rebalance."
        if figures[name].slots <= (1 + IMBALANCED) / 2 * slots:
            advice = "Tokens do not explain it: look for a throttled device, or another process on it."
    return Cause("imbalance", sum(excess.values()), finding, advice)


def slow_link(run: Run) -> Cause | None:
    """The transfers outlast all the other work, so that even a perfect schedule would wait for them."""
    own = [line.comm[line.carries_tokens] if len(line.passes) else line.comm for line in run.lines]
    # The device with the shortest transfers waits least for the other ranks, so it shows the link itself.
    wire, line = min(zip((Intervals.of(comm).length for comm in own), run.lines), key=lambda pair: pair[0])
    compute = max(total.compute for total in run.totals)
    if step := run.step:  # on a CPU, Nsight does not see the work between the layers
        compute = max(compute, round((step.time - step.exposed) * _exposed(run) / max(1, step.exposed)))
    if wire <= compute:
        return None
    sent = sum(figures[line.name].sent for figures in run.parts.values() if line.name in figures)
    rate = f", at {sent / wire:.3g} GB/s" if sent else ""
    finding = f"Transfers take {wire / 1e6:.2f} ms of the trace{rate}, "
    finding += f"and there are only {compute / 1e6:.2f} ms of other work to hide them."
    advice = "No schedule hides the difference. Send fewer bytes"
    advice += " (bfloat16, or wire_bits=8)" if _has_layers(run) else ""
    advice += ", keep the group inside one node, or check the link with `torchrun -m smartmoe doctor`."
    waiting = _in_all_steps(run, step, run.spare * step.time) if step else wire  # with the cores idle
    return Cause("slow link", min(wire - compute, waiting), finding, advice)


def count_exchange(run: Run) -> Cause:
    finding = "Ranks wait in the count exchange, which is the first communication of a layer."
    advice = (
        "Look before the layer for what makes one rank late: data loading, logging or batches of unequal size. "
        "With few tokens it is the link's latency, and a larger batch spreads that."
    )
    return Cause("count exchange", mean(map(_waits_for_counts_alone, run.lines)), finding, advice)


def _waits_for_counts_alone(line: Timeline) -> int:
    """Counts that travel beside another transfer are queued behind it."""
    counts = line.launched_in(line.comm, is_count_exchange)
    return line.exposed(Intervals.of(line.comm[~counts]).cut_out_of(line.comm[counts]))


def outside_layers(run: Run) -> Cause | None:
    others = {part: figures.values() for part, figures in run.parts.items() if part.layer is None}
    others.pop(Part(None, "counts"), None)
    if not (others and _has_layers(run)):
        return None
    worst = max(others, key=lambda part: sum(each.exposed for each in others[part]))
    finding = f"Communication outside the MoE layers is exposed, most of all {worst.name}."
    advice = "If it reduces gradients, do that in buckets during backward, or once in several batches."
    cost = _cost(run, lambda line: (line.comm_pass == NONE) & ~line.launched_in(line.comm, is_count_exchange))
    return Cause("outside the layers", cost, finding, advice)


def _at_either_end(line: Timeline) -> np.ndarray:
    last = chunks_by_pass(line)[line.comm_pass] - 1
    chunk = np.array([*(label.facts.get("chunk", 0) for label in line.trace.labels), 0])[line.range_of(line.comm)]
    combines = line.launched_in(line.comm, lambda label: label.name == "combine")
    return (line.comm_pass != NONE) & (chunk == np.where(combines, last, 0))


def ramp(run: Run) -> Cause:
    if run.step and run.step.interleaved:
        finding = "Micro-batches hide each other's transfers, but less so at the start and at the end of a step."
        advice = "Use more micro-batches in a step."
        return Cause("ramp", _in_all_steps(run, run.step, run.step.hiding_saves), finding, advice)
    finding = "The pipeline works, but its first dispatch and last combine have too little to hide behind."
    advice = "More chunks shorten both, at the price of smaller matrix products. Shared experts also fill the gap."
    return Cause("ramp", _cost(run, _at_either_end), finding, advice)
