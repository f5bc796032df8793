"""Decides how a call runs, from the ranks' token counts and costs: pure functions, with no device, clock or group.

    counts.py -> choice.py, which prices its options by costs.py and overheads.py -> plan.py, for one rank

`placement.py` says which rank holds which expert, and `arrange.py` finds better placements. `decoding.py` says when a
small batch needs no plan. `order.py` says in which order micro-batches take turns. `simulate.py` runs all this for a
cluster that is only described, and `simulate_step.py` extends that to a whole step.

A *slot* is one pair of a token and an expert. A *row* is one token on the wire, which serves all its slots on the rank
that receives it. A *chunk* is a share of every rank's rows, so that one can travel while another is computed. A
*shadow* is a busy expert whose weights a rank borrows for one step, to keep its tokens at home. With *hierarchical*
dispatch a row crosses to each node once and is passed on inside it. In shapes, W counts ranks, E experts, and M the
experts that one rank might shadow.
"""
