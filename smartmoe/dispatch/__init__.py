"""The way of a token: count exchange, plan, then permute, dispatch, experts, combine and unpermute for each chunk.

Running a call
    select.py        chooses how it runs. Start here
    pipeline.py      runs a plan, forward and backward
    dispatcher.py    moves the pipeline's rows
    shadows.py       moves the weights of the experts that it borrows
    decode.py        runs a small batch without a plan
    same_tokens.py   runs a batch that all ranks have, without a plan
What those work from
    call.py          one call's tensors, and what the ranks tell each other about it
    settings.py      the layer's settings
    measure.py       times the link and the experts, for the planner
    history.py       what the layer remembers of its routing
Under `interleave`
    micro_batch.py   a micro-batch, and the state of which each has its own
    turns.py         micro-batches that take turns, and what happens if one fails
    threads.py       the threads in which they run
    node_numbers.py  orders the graphs that they leave to a later backward
Under `torch.compile`
    custom_ops.py    shows a layer to the compiler as one operator
    inner_graph.py   the autograd graph inside that operator

In shapes, S counts this rank's tokens, k their choices, d their width, W the ranks, E all experts and n this rank's.
Here a choice is a *key*: the global expert id plus one, so that 0 is "none" and can index a table.
"""
