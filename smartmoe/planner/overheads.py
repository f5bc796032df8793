"""What a step costs beyond its arithmetic and its bytes. This is all that the cost model knows of the device."""

from dataclasses import dataclass

LAUNCHES = 20  # of a forward or a backward pass over one batch, not counting the transfers
BATCH_LAUNCHES = 6.5  # that each further batch adds to a pass
MODULE_LAUNCHES = 8  # that each expert adds to a batch's pass, if the experts are called one by one
KERNEL_GAP = 3e-6  # seconds that a GPU loses on each kernel, as it starts and as its last blocks finish


@dataclass(frozen=True)
class Overheads:
    """Times are in seconds. The defaults are a CPU's, where the host and the device are one."""

    per_pass: float = 300e-6  # the device's time for a forward or backward pass with no rows
    per_batch: float = 300e-6  # and for each further batch in it
    planning: float = 400e-6  # the device idles this long after the count exchange, while the host plans
    counting: float = 3e-3  # all that a call saves by skipping the count exchange, but for the link's latency
    launch: float = 0.0  # the host's time to queue a kernel or a transfer, during which the device works on
    expert_launches: float = 0.0  # that each expert adds to a batch's pass
    reserved: float = 0.0  # the share of the device that is left to the transfers throughout a chunked pass
    contention: float = 0.15  # the share that is lost instead, and only while transfers and experts both run
    spares_link: bool = True  # whether a plan may be slower than one batch, if it frees the link for other traffic
    interleaved_chunks: int = 1  # the most, when other micro-batches hide the link

    def host_time(self, batches: int, transfers: int, experts: int) -> float:
        """How long the host takes to queue one pass. `experts` counts an expert once for each batch that it is in."""
        return self.launch * (LAUNCHES + (batches - 1) * BATCH_LAUNCHES + transfers + experts * self.expert_launches)


def gpu_overheads(launch: float = 20e-6, reserved: float = 16 / 132, stacked: bool = True) -> Overheads:
    """The defaults are estimates for an H100. The host's time for a `launch` includes the Python round it."""
    planning = 12 * launch  # both are Python, so a slower host takes longer for both
    return Overheads(
        per_pass=LAUNCHES * KERNEL_GAP,
        per_batch=BATCH_LAUNCHES * KERNEL_GAP,
        planning=planning,
        counting=planning + 4 * launch,
        launch=launch,
        expert_launches=0.0 if stacked else MODULE_LAUNCHES,
        reserved=reserved,
        contention=0.0 if reserved else Overheads.contention,
        spares_link=False,
        interleaved_chunks=2,  # handing over at the count exchange leaves gaps on the link, which a second chunk fills
    )
