"""What a rank's experts compute, on a batch of rows. Nothing here knows of other ranks.

`interface` is what the pipeline calls, and `binding` picks its implementation for a layer's `experts`:

- Stacked MLPs (`mlp`, `linear`) have a hand-written backward (`stacked`). `gpu` builds it from the operations in `ops`,
  which have Triton kernels in `kernels/`. `cpu` builds it from blocks that fit the cache (`cpu_gemm`, `cpu_grads`).
- The user's own modules run under autograd (`modules`, with `stand_ins`, `mixing` and `anatomy`).

`slots` says which rows go to which expert, and `reference` is the per-token loop that everything is checked against.
The smaller parts are `activations`, `sums` (of each row's slots), `keys` (tables of expert ids), `routing` (a router's
top-k), `seeding` (distinct experts from one seed) and `reserved_sms` (the SMs that GEMMs leave to NCCL).
"""
