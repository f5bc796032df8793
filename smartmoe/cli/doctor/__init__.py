"""The checks of `smartmoe doctor`. Each yields findings about this rank.

examine.py    runs the checks on all ranks, and prints each finding once
machine.py    checks what is installed, and what it runs on
settings.py   checks the environment variables
links.py      checks the links between the ranks
layer.py      checks a small layer against the per-token loop
finding.py    what a check yields
"""
