"""Complete prompts on all ranks: one prompt together, or many in batches that are dealt out among the ranks.

A text depends on the seed and on its place in the job, but not on the number of ranks or the size of a batch.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation import BaseStreamer

from smartmoe.cli.generate.prompts import Encoder
from smartmoe.groups import rank_and_size
from smartmoe.layers.serving import serving
from smartmoe.models.generation import plain_generate, same_tokens
from smartmoe.parallel.groups import gathered


@dataclass
class Request:
    prompt: str
    prompt_tokens: list[int]
    sample: int
    number: int  # in the whole job; it picks the random stream


@dataclass
class Completion:
    prompt: str
    sample: int
    text: str
    tokens: list[int]
    finish: str  # "stop", "length" or "context"


@dataclass
class Sampling:
    temperature: float  # 0 is greedy
    top_k: int  # 0 is all
    top_p: float
    seed: int
    tokens: int  # ids from here on only pad the embedding, and have no text


class Sampler(LogitsProcessor):
    """Leaves one possible token in each row. With `shared`, all ranks have these rows and take the first's choice."""

    def __init__(self, sampling: Sampling, numbers: list[int], device: torch.device, shared: bool) -> None:
        self.sampling, self.shared = sampling, shared
        seeds = [random.Random(f"{sampling.seed} {number}").getrandbits(63) for number in numbers]
        self.generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self.warpers: list[LogitsProcessor] = []
        if sampling.temperature:
            self.warpers.append(TemperatureLogitsWarper(float(sampling.temperature)))
        if sampling.top_k:
            self.warpers.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self.warpers.append(TopPLogitsWarper(sampling.top_p))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        chosen = self.choose(input_ids, scores[:, : self.sampling.tokens])
        if self.shared:  # ranks on unlike processors may round differently
            dist.broadcast(chosen, 0)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def choose(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self.sampling.temperature:
            return scores.argmax(-1)
        scores = (scores - scores.amax(-1, keepdim=True)).double()  # a tiny temperature must not overflow
        for warper in self.warpers:
            scores = warper(input_ids, scores)  # type: ignore[arg-type]
        return torch.cat(
            [torch.multinomial(row, 1, generator=g) for row, g in zip(scores.softmax(-1), self.generators)]
        )


class Completer:
    def __init__(self, model: PreTrainedModel, encoder: Encoder, sampling: Sampling, max_new_tokens: int) -> None:
        self.model, self.encoder, self.sampling, self.max_new_tokens = model, encoder, sampling, max_new_tokens
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), encoder.tokenizer.eos_token_id]
        self.ends = sorted({token for token in ends if token is not None})
        self.pad = self.ends[0] if self.ends else 0
        penalty = model.generation_config.repetition_penalty
        model.generation_config = GenerationConfig(
            eos_token_id=self.ends or None, pad_token_id=self.pad, repetition_penalty=penalty
        )

    def one(self, request: Request, show: Callable[[str], None] | None) -> Completion:
        """All ranks work on the same text, which needs no dispatch. `show` gets the text as it grows."""
        streamer = Streamer(self.encoder, request, show) if show else None
        with same_tokens(self.model):
            return self.batch([request], shared=rank_and_size()[1] > 1, streamer=streamer)[0]

    def many(self, requests: list[Request], batch_size: int) -> Iterator[Completion]:
        """Each rank takes a batch and then serves the others. All ranks get all completions, in order."""
        rank, ranks = rank_and_size()
        size = min(batch_size, math.ceil(len(requests) / ranks))
        runs = [list(run) for _, run in groupby(requests, self.new_tokens_for)]  # no row may outrun the context
        batches = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
        for first in range(0, len(batches), ranks):
            with serving(self.model):
                mine = self.batch(batches[first + rank]) if first + rank < len(batches) else []
            for completions in gathered(mine):
                yield from completions

    def new_tokens_for(self, request: Request) -> int:
        return min(self.max_new_tokens, self.encoder.context - len(request.prompt_tokens))

    def batch(
        self, requests: list[Request], shared: bool = False, streamer: BaseStreamer | None = None
    ) -> list[Completion]:
        prompts, device = [request.prompt_tokens for request in requests], self.model.device
        width = max(map(len, prompts))
        sampler = Sampler(self.sampling, [request.number for request in requests], device, shared)
        rows = plain_generate(
            self.model,
            # Padding repeats a row's own token, so that a repetition penalty does not see it.
            torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=device),
            attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device),
            max_new_tokens=self.new_tokens_for(requests[0]),
            logits_processor=LogitsProcessorList([sampler]),
            streamer=streamer,
        )
        return [self.completion(request, row) for request, row in zip(requests, rows[:, width:].tolist())]

    def completion(self, request: Request, tokens: list[int]) -> Completion:
        finish = "length" if len(tokens) == self.max_new_tokens else "context"
        if ends := [i for i, token in enumerate(tokens) if token in self.ends]:
            tokens, finish = tokens[: ends[0]], "stop"
        return Completion(
            request.prompt, request.sample, self.encoder.decode(request.prompt_tokens, tokens), tokens, finish
        )


class Streamer(BaseStreamer):
    """Shows the text that `Completion.text` will have, as far as it is settled."""

    def __init__(self, encoder: Encoder, request: Request, show: Callable[[str], None]) -> None:
        self.encoder, self.prompt, self.show = encoder, request.prompt_tokens, show
        self.tokens: list[int] = []
        self.shown = 0

    def put(self, value: Tensor) -> None:
        self.tokens += value.flatten().tolist()
        self.catch_up(self.text().rstrip("\ufffd"))  # the rest of that character is in the next token

    def end(self) -> None:
        self.catch_up(self.text())

    def text(self) -> str:
        return self.encoder.decode(self.prompt, self.tokens[len(self.prompt) :])

    def catch_up(self, text: str) -> None:
        self.show(text[self.shown :])
        self.shown = max(self.shown, len(text))
