"""What a training loop needs when each rank holds other experts. It attaches to the layers from outside.

Start here
    patches.py               lists every hook and patch, with its reason, and installs them
    experts.py               tells which tensors are the experts', and which model a layer is part of
    groups.py                finds the ranks that hold the same experts
    pipeline.py              keeps layers and gates within their pipeline stage
    trainers.py              corrects Lightning's `predict` and TRL's update of a reference model
Averaging gradients
    ddp.py                   under torch's DDP
    fsdp.py                  under FSDP2: `shard_experts`
    tensor_parallel.py       over a layer's `slice_group`
    reducer.py               the all-reduces behind `ddp.py` and the grouped wrapper, `smartmoe/distributed.py`
    sharing.py               experts whose weights have other users
    drift.py                 warns if the ranks' dense weights come to differ
Micro-batches
    interleave.py            `interleave`, and the state of which each micro-batch has its own
    interleaved_globals.py   that state in torch's generators and global variables
    interleaved_checks.py    refuses a `micro_step` that changes the model
    interleaved_ddp.py       lets DDP reduce once, in the last micro-batch's backward
    interleaved_fsdp.py      lets the micro-batches share FSDP2's gathered parameters
    overrides.py             changes torch's classes for those two, while `interleave` runs
The optimizer's step
    clipping.py              `clip_grad_norm_`
    scaling.py               `GradScaler`
State
    state/                   what `state_dict()` contains under each wrapper
    rebalancing.py           `rebalance`, which moves experts between ranks
    rows.py                  cuts and joins stacks of experts and their optimizer state
    polling.py               waits for the other ranks without a collective, and says what it is waiting for
"""
