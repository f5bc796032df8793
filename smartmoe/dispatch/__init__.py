"""The way of a token: count exchange, plan, then permute, dispatch, experts, combine and unpermute for each chunk.

`select` chooses how a `call` runs. `pipeline` runs a plan, with the `dispatcher` moving rows and `shadows` weights.
`decode` and `same_tokens` are the two ways that need no plan.

S tokens on this rank, k choices per token, d their width, W ranks, E experts in all, n of them on this rank.
Here a choice is a *key*: the global expert id plus one, so that 0 is "none" and can index a table.
"""
