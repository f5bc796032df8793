"""accelerate and Lightning save on rank 0 alone. A run that they resume goes on as the unbroken one does."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from small_model import Model, assert_same_weights, batch, expert_group, share, train


def with_accelerate(folder):
    from accelerate import Accelerator

    def run(seed, steps):
        accelerator, bare = Accelerator(cpu=True), Model(expert_group(), "modules", seed=seed)
        model, optimizer = accelerator.prepare(bare, torch.optim.Adam(bare.parameters(), 0.01))
        if steps.start:
            accelerator.load_state(folder)
        train(model, optimizer, steps)
        accelerator.save_state(folder / str(steps.start) if steps.start else folder)
        accelerator.wait_for_everyone()
        return bare

    run(0, range(2))
    return run(1, range(2, 3)), "modules"


def with_lightning(folder):
    import lightning

    batches = [share(batch(step)) for step in range(3)]

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.model = Model(expert_group(), seed=seed)

        def training_step(self, *_):
            return self.model(batches[self.global_step]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def run(seed, epochs, resume=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "last")
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            precision="64-true",
            max_epochs=epochs,
            callbacks=saving,
            **quiet,
        )
        trainer.fit(module := Module(seed), [0], ckpt_path=resume)
        return module.model

    run(0, 2)
    return run(1, 3, folder / "last.ckpt"), "stacked"


def resumed(tool, folder):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", TORCHELASTIC_RUN_ID="test")
    os.environ.update(MASTER_ADDR="127.0.0.1", GROUP_RANK="0", OMP_NUM_THREADS="1")
    model, kind = tool(folder)
    reference = Model(None, kind)
    train(reference, torch.optim.Adam(reference.parameters(), 0.01), range(3), part=lambda tokens: tokens)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("tool", [with_accelerate, with_lightning])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, tool):
    on_ranks(2, resumed, tool, tmp_path, fresh=True)
