"""Run by test_upcycled_folders.py: opens each folder in plain transformers, and notes what came of it.

Beside each folder it leaves the results, and the model as transformers saves it again.
"""

import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoTokenizer

sys.modules["smartmoe"] = None  # importing it now fails


def refuses(load, folder):
    try:
        load(folder)
    except (OSError, ValueError) as error:
        return "trust_remote_code" in str(error)
    return False


for case in sorted(Path(sys.argv[1]).iterdir()):
    job, folder = torch.load(case / "job.pt"), case / "saved"
    auto, dense, ids = getattr(transformers, job["auto"]), getattr(transformers, job["dense"]), job["ids"]
    needs_code = refuses(auto.from_pretrained, folder)
    options = {"trust_remote_code": True} if needs_code else {}
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    results = {"class": type(model).__name__, "problems": [each for kind in report.values() for each in kind]}
    results["logits"] = model(ids)[0].detach()
    if model.can_generate():
        results["text"] = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, do_sample=False)
    if (folder / "tokenizer.json").exists():
        results["tokens"] = AutoTokenizer.from_pretrained(folder)("w3 w5").input_ids

    model(ids)[0].square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    results["tuned"] = model(ids)[0].detach()
    model.save_pretrained(case / "again")
    results["again"] = auto.from_pretrained(case / "again", **options)(ids)[0].detach()
    loaders = auto.from_pretrained, dense.from_pretrained
    if needs_code:
        results["refusals"] = [refuses(load, each) for load in loaders for each in (folder, case / "again")]
    torch.save(results, case / "results.pt")
