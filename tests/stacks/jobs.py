"""One fine-tuning job for each library, written as for a plain transformers model.

Each takes four optimizer steps, with accumulation and clipping. It saves its state after two, evaluates, and leaves the
model of the last step in `folder / "last"`. It returns the figures that it has logged. With `resume`, it starts from
the state that an earlier run has saved in that folder.
"""

import os

import lightning
import torch
import trl
from accelerate import Accelerator
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, DistributedSampler
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast, Trainer, TrainingArguments

WORDS = 64
MAX_NORM = 0.05  # less than every gradient's, so that each step is clipped
ADAM = {"lr": 1e-2, "eps": 1e-4}
ROWS = torch.randint(2, WORDS, (32, 10), generator=torch.Generator().manual_seed(1))
UNEVEN = [row[: 5 + number % 6].tolist() for number, row in enumerate(ROWS)]
HELD_OUT = ROWS[:4].flip(1)


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def text(row):
    return "".join(f" w{int(number)}" for number in row)


def batch_size():
    return 4 // int(os.environ.get("WORLD_SIZE", 1))


def arguments(kind, folder, **more):
    return kind(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=4,
        per_device_train_batch_size=batch_size(),
        per_device_eval_batch_size=batch_size(),
        gradient_accumulation_steps=2,
        optim="adamw_torch",
        learning_rate=ADAM["lr"],
        adam_epsilon=ADAM["eps"],
        max_grad_norm=MAX_NORM,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="earliness",
        report_to=[],
        disable_tqdm=True,
        **more,
    )


def run_trainer(kind, model, args, resume, **parts):
    """The best model is that of step 2, and is saved in `best`."""

    class Earliest(kind):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_earliness": -self.state.global_step}

    trainer = Earliest(model, args=args, processing_class=tokenizer(), **parts)
    trainer.train(resume and str(resume / "checkpoint-2"))
    trainer.save_model(f"{args.output_dir}/best")
    if trainer.is_world_process_zero():
        os.rename(f"{args.output_dir}/checkpoint-4", f"{args.output_dir}/last")
    logs = trainer.state.log_history
    return [log[key] for log in logs for key in ("grad_norm", "eval_loss", "aux_loss") if key in log]


def with_trainer(model, folder, resume=None):
    train, held_out = ([{"input_ids": row} for row in rows] for rows in (UNEVEN, HELD_OUT.tolist()))
    collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    args = arguments(TrainingArguments, folder)
    return run_trainer(Trainer, model, args, resume, train_dataset=train, eval_dataset=held_out, data_collator=collator)


def with_sft(model, folder, resume=None):
    train, held_out = (Dataset.from_dict({"text": [*map(text, rows)]}) for rows in (UNEVEN, HELD_OUT))
    args = arguments(trl.SFTConfig, folder)
    return run_trainer(trl.SFTTrainer, model, args, resume, train_dataset=train, eval_dataset=held_out)


def with_dpo(model, folder, resume=None, sync=False, **parts):
    train, held_out = (
        Dataset.from_list([{"prompt": text(r[:2]), "chosen": text(r[2:]), "rejected": text(r[:4])} for r in rows])
        for rows in (UNEVEN, HELD_OUT)
    )
    args = arguments(trl.DPOConfig, folder, sync_ref_model=sync, ref_model_sync_steps=1)
    return run_trainer(trl.DPOTrainer, model, args, resume, train_dataset=train, eval_dataset=held_out, **parts)


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def with_accelerate(model, folder, resume=None):
    accelerator, figures = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    optimizer = torch.optim.AdamW(trained(model), **ADAM)
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, DataLoader(ROWS, batch_size()))
    if resume:
        accelerator.load_state(resume / "state")
        loader = accelerator.skip_first_batches(loader, 4)
    for number, ids in enumerate(loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(ids, labels=ids).loss)
            if accelerator.sync_gradients:
                figures.append(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM).item())
            optimizer.step()
            optimizer.zero_grad()
        if number == 3:
            accelerator.save_state(folder / "state")
    with torch.no_grad():
        figures.append(model.eval()(HELD_OUT, labels=HELD_OUT).loss.item())
    accelerator.unwrap_model(model).save_pretrained(folder / "last", is_main_process=accelerator.is_main_process)
    return figures


class FineTuning(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

    def validation_step(self, ids):
        self.log("loss", self.model(ids, labels=ids).loss, sync_dist=True)

    def predict_step(self, ids):
        return self.model(ids).logits.square().mean()

    def on_predict_epoch_end(self):
        self.all_gather(torch.ones(1))  # as a program does that collects the predictions

    def configure_optimizers(self):
        return torch.optim.AdamW(trained(self), **ADAM)


def with_lightning(model, folder, resume=None):
    ranks = 4 // batch_size()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=MAX_NORM,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
    )
    in_order = DistributedSampler(ROWS[:16], ranks, int(os.environ.get("RANK", 0)), shuffle=False)
    loaders = DataLoader(ROWS[:16], batch_size(), sampler=in_order), DataLoader(HELD_OUT, batch_size())
    trainer.fit(module := FineTuning(model), *loaders, ckpt_path=resume and resume / "step=2.ckpt")
    figures = [trainer.callback_metrics["loss"].item(), trainer.validate(module, loaders[1], verbose=False)[0]["loss"]]
    predictions = trainer.predict(module, DataLoader(HELD_OUT[:3]))  # two ranks get two batches and one
    if trainer.is_global_zero:
        model.save_pretrained(folder / "last")
    return [*figures, predictions[0].item(), predictions[-1].item()]
