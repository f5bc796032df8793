"""Fine-tune a Hugging Face MoE model with TRL's SFTTrainer and LoRA, with its experts spread over the ranks.

torchrun --nproc-per-node 2 examples/finetune.py

Only the line that loads the model differs from a script for plain transformers. The adapter opens in plain PEFT.
"""

import argparse

import torch
from datasets import Dataset, load_dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import smartmoe

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Egypt": "Cairo"}
CAPITALS |= {"Norway": "Oslo", "Canada": "Ottawa", "Spain": "Madrid"}


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def pirate_answers():
    """A small data set, which teaches the model one manner of answering."""
    answers = {country: f"Arr, that be {city}, matey!" for country, city in CAPITALS.items()}
    rows = [{"prompt": question(c), "completion": [{"role": "assistant", "content": a}]} for c, a in answers.items()]
    return Dataset.from_list(rows)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument(
    "--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--dataset", help="a data set in one of TRL's formats; by default eight answers of a pirate")
parser.add_argument("--output", default="build/finetuned", help="the folder for the checkpoints and the adapter")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--resume", action="store_true", help="go on from the latest checkpoint in the output folder")
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
model = smartmoe.from_pretrained(args.model, torch.bfloat16 if on_gpu else torch.float32)
tokenizer = AutoTokenizer.from_pretrained(args.model)
lora = LoraConfig(
    task_type="CAUSAL_LM",
    r=8,
    lora_alpha=16,
    target_modules=["q_proj", "v_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
)
settings = SFTConfig(
    args.output,
    use_cpu=not on_gpu,
    bf16=on_gpu,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=args.learning_rate,
    logging_steps=1,
    save_steps=0.5,
    save_total_limit=1,
)
dataset = load_dataset(args.dataset, split="train") if args.dataset else pirate_answers()
trainer = SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model()

# Every rank generates, because each needs the others' experts.
prompt = tokenizer.apply_chat_template(question("Italy"), add_generation_prompt=True, return_tensors="pt")
tokens = trainer.model.eval().generate(**prompt.to(model.device), max_new_tokens=16, do_sample=False, use_cache=True)
answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
trainer.accelerator.print(f"The capital of Italy? {answer}\nThe adapter is in {args.output}.")
