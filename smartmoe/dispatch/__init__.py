"""The way of a token: count exchange, plan, then dispatch, experts and combine for each chunk.

S tokens on this rank, k choices per token, d their width, W ranks, E experts in all, n of them on this rank.
Inside the schedule a choice is a *key*: the global expert id plus one, so that 0 is "none" and can index a table.
"""
