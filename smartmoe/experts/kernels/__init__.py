"""GPU kernels for the operations in `experts/ops.py`.

`choice` decides whether a kernel or its reference runs, `verify` compares the two on `samples`, and `launch` starts a
Triton program. The other files hold the kernels, and are imported only when a GPU needs them. In the order of a step,
they are `router`, `counting`, `sorting`, `rows`, `gemm` or `grouped_mm`, and `activation`. `parts` is what they share.
"""
