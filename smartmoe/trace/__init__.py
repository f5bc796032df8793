"""What a layer shows to profilers. `smartmoe.report` reads the traces that they write.

ranges.py       opens named ranges in Nsight Systems and the PyTorch profiler
labels.py       spells a range's name, and parses it again
names.py        finds a layer's name in its model
cores.py        reads how busy this rank's CPU cores are
recorder.py     `smartmoe.record`, which writes a trace for each rank
unobserved.py   hides bookkeeping from tools that intercept operators, such as FLOP counters
"""
