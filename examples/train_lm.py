"""Train a small Mixture-of-Experts language model on text, with its experts spread over the ranks.

torchrun --nproc-per-node 2 examples/train_lm.py
torchrun --nproc-per-node 2 --max-restarts 3 examples/train_lm.py --checkpoint run --wrapper fsdp
"""

import sys
from argparse import Namespace

import torch
from lm.options import make_parser
from lm.text import Text
from lm.trainer import Trainer
from rich.console import Console
from rich.progress import track

import smartmoe
from smartmoe.launch import launched
from smartmoe.text import printable
from smartmoe.transport.together import together

TIMED_STEPS, TRACED_STEPS = 11, 3


def train(trainer: Trainer, text: Text, options: Namespace, console: Console) -> None:
    done = 0
    if options.checkpoint and smartmoe.has_checkpoint(options.checkpoint):
        extra = smartmoe.load_checkpoint(options.checkpoint, trainer.model, trainer.optimizer)
        done = extra["step"]
        if extra["scaler"]:
            trainer.scaler.load_state_dict(extra["scaler"])
        console.print(f"resumed after step {done}")
    steps = range(done + 1, options.steps + 1)
    for step in track(steps, "training", console=console, transient=True, disable=not console.is_terminal):
        seed = hash((options.seed, step)) % 2**31  # nothing random is carried from step to step, so none is saved
        torch.manual_seed(seed + 1 + trainer.rank)  # for gates that add noise
        loss = trainer.step(text.batch(options.batch, seed), step)
        if step in (1, options.steps) or step % options.log_every == 0:
            console.print(f"step {step:5}  loss {trainer.mean(loss):.4f}")
        if options.checkpoint and (step == options.steps or step % options.save_every == 0):
            extra = {"step": step, "scaler": trainer.scaler.state_dict()}
            smartmoe.save_checkpoint(options.checkpoint, trainer.model, trainer.optimizer, extra)


@torch.no_grad()
def held_out_loss(trainer: Trainer, text: Text) -> float:
    trainer.model.eval()
    batches = text.held_out_batches(trainer.options.batch)
    return trainer.mean(sum(trainer.loss(batch) * len(batch) for batch in batches)) / sum(map(len, batches))


@torch.no_grad()
def sample(trainer: Trainer, options: Namespace) -> str:
    """Every rank writes one, since every rank's experts are needed."""
    trainer.model.eval()
    torch.manual_seed(options.seed)
    written = torch.tensor(list(b"The "), device=trainer.device)
    for _ in range(options.sample):
        chances = (trainer.logits(written[None, -options.context :])[-1] / 0.7).softmax(0)
        written = torch.cat([written, chances.multinomial(1)])
    return printable(bytes(written.tolist()).decode(errors="replace"))


def run(options: Namespace, device: torch.device) -> None:
    with together(None):
        text = Text(options.text, options.context)
    trainer = Trainer(options, device)
    console = Console(quiet=trainer.rank > 0, markup=False, emoji=False, highlight=False, soft_wrap=True)
    console.print(
        f"{options.layers} layers of {options.experts} experts on {trainer.ranks} {device.type} rank(s), "
        f"{len(text.training):,} bytes of text"
    )
    train(trainer, text, options, console)
    console.print(f"held-out loss {held_out_loss(trainer, text):.4f}")
    if options.sample > 0:
        console.print(f"sample: {sample(trainer, options)}")

    batch = text.batch(options.batch, options.seed)
    seconds = trainer.step_seconds(batch, TIMED_STEPS)
    console.print(f"step time: {seconds[True] * 1e3:.1f} ms with overlap, {seconds[False] * 1e3:.1f} ms without")
    if options.trace:
        with smartmoe.record(options.trace):
            for _ in range(TRACED_STEPS):
                trainer.step(batch, options.steps)
        console.print(f"recorded {TRACED_STEPS} steps in {printable(str(options.trace))}, for `smartmoe report`")


def main() -> None:
    options = make_parser(__doc__).parse_args()
    try:
        with launched() as device:
            run(options, device)
    except (OSError, ValueError) as error:
        sys.exit(f"train_lm.py: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
