"""Reads profiler traces, and says how much of the communication was hidden behind compute and why the rest was not.

A trace passes through the files in this order:

files.py       finds the traces, and hands each to its reader
kineto.py      reads the PyTorch profiler's JSON
nsys.py        reads Nsight Systems' SQLite export
events.py      the tables of events that both readers produce
timeline.py    splits one device's events into communication and compute
intervals.py   the arithmetic on time intervals that the rest uses
figures.py     adds up one device's times, in total and for each layer
steps.py       finds one device's steps and micro-batches
outlook.py     a typical step's time, and what more overlap would save
runs.py        gathers the devices of one job
causes.py      says why communication is exposed, and what to do about it
summary.py     the report as plain data, which `--json` prints
tables.py      the report as text
plot.py        the report as a picture
"""
