"""What `smartmoe generate` does once its options are parsed."""

import json
import random
import re
import sys
from argparse import Namespace
from dataclasses import asdict
from itertools import count

import torch
from transformers import PreTrainedModel

from smartmoe.cli.generate.completion import Completer, Completion, Request, Sampling
from smartmoe.cli.generate.prompts import Encoder, from_first_rank, read_prompts, typed_prompts
from smartmoe.groups import is_first_rank
from smartmoe.models.folders import open_checkpoint
from smartmoe.models.loading import from_pretrained
from smartmoe.models.opening import class_for
from smartmoe.models.tokenizer import check_size, load_tokenizer
from smartmoe.text import printable
from smartmoe.transport.together import together

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these; tabs and newlines stay


def run_session(args: Namespace, device: torch.device) -> None:
    """Everything that can be wrong with the input is checked before the weights are read."""
    with together(None):
        prompts = given_prompts(args) if is_first_rank() else {}
    prompts, seed = from_first_rank((prompts, random.getrandbits(63) if args.seed is None else args.seed), device)
    with together(None):
        checkpoint = open_checkpoint(args.model)
        kind = class_for(checkpoint.config)
        if checkpoint.config.is_encoder_decoder or (issubclass(kind, PreTrainedModel) and not kind.can_generate()):
            raise ValueError(f"{args.model} is a {kind.__name__}, and only causal language models continue text")
        tokenizer = load_tokenizer(checkpoint.folder, args.vocab_file, args.merge_file)
        check_size(tokenizer, checkpoint.config)
        if args.chat and not tokenizer.chat_template:
            raise ValueError(f"--chat needs a chat template, and the tokenizer of {args.model} has none")
        encoder = Encoder(tokenizer, checkpoint.config, chat=args.chat is not False and bool(tokenizer.chat_template))
        encoded = [(prompt, encode(encoder, place, prompt)) for place, prompt in prompts.items()]
    model = from_pretrained(checkpoint, args.dtype, device=device)
    sampling = choose_sampling(args, model, seed, len(tokenizer))
    session = Session(Completer(model, encoder, sampling, args.max_new_tokens), args)
    if encoded:
        session.answer(encoded)
    else:
        session.converse()


def given_prompts(args: Namespace) -> dict[str, str]:
    """Prompts by where they came from. None at all means that they will be typed."""
    if args.prompt_file:
        return {f"{args.prompt_file}, line {line}": text for line, text in read_prompts(args.prompt_file).items()}
    unprompted = [""] if args.num_samples and not args.interactive else []
    return {f"prompt {number}": text for number, text in enumerate(args.prompt or unprompted, 1)}


def encode(encoder: Encoder, place: str, prompt: str) -> list[int]:
    try:
        return encoder.encode(prompt)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def choose_sampling(args: Namespace, model: PreTrainedModel, seed: int, tokens: int) -> Sampling:
    """What is not given is as the model's generation config says. An option that only sampling uses turns it on."""
    own = model.generation_config
    asked = (args.num_samples or 1) > 1 or any(value is not None for value in (args.top_k, args.top_p, args.seed))
    defaults = {"temperature": 1.0 if asked or own.do_sample else 0.0, "top_k": 0, "top_p": 1.0}
    for source in [own, args] if own.do_sample else [args]:
        defaults |= {name: getattr(source, name) for name in defaults if getattr(source, name) is not None}
    return Sampling(**defaults, seed=seed, tokens=tokens)  # type: ignore[arg-type]


class Session:
    def __init__(self, completer: Completer, args: Namespace) -> None:
        self.completer, self.args, self.numbers = completer, args, count()
        self.chat = completer.encoder.chat

    def answer(self, prompts: list[tuple[str, list[int]]]) -> Completion:
        """Print every sample of every prompt, and return the last."""
        samples = range(self.args.num_samples or 1)
        requests = [Request(*prompt, sample, next(self.numbers)) for prompt in prompts for sample in samples]
        if len(requests) == 1 and not self.args.json:
            self.show("" if self.chat else requests[0].prompt)
            completion = self.completer.one(requests[0], self.show if is_first_rank() else None)
            self.show("\n")
            return completion
        alone = len(requests) == 1
        completions = (
            [self.completer.one(requests[0], None)] if alone else self.completer.many(requests, self.args.batch_size)
        )
        for number, completion in enumerate(completions):
            if self.args.json:
                self.show(json.dumps(asdict(completion)) + "\n")
            else:
                prompt = f"> {completion.prompt}\n" if self.chat and completion.prompt else completion.prompt
                self.show(("\n" if number else "") + f"{prompt}{completion.text}\n")
        return completion

    def converse(self) -> None:
        history: list[dict[str, str]] = []
        for prompt in typed_prompts(self.completer.model.device):
            try:
                tokens = self.completer.encoder.encode(prompt, history, self.args.max_new_tokens)
            except ValueError as error:  # every rank has the prompt, so every rank gets here
                if is_first_rank():
                    print(f"smartmoe generate: {printable(str(error))}", file=sys.stderr, flush=True)
                continue
            reply = self.answer([(prompt, tokens)]).text
            if self.chat:
                history += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]

    @staticmethod
    def show(text: str) -> None:
        if is_first_rank():
            print(CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text), end="", flush=True)
