"""Where prompts come from, and how they become tokens."""

import signal
import sys
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from smartmoe.groups import is_first_rank
from smartmoe.models.files import reading

T = TypeVar("T")
HEARTBEAT_SECONDS = 0.5
NOT_YET = ""  # no line is empty: it has at least its newline
MAX_CHARACTERS_PER_TOKEN = 256  # above any vocabulary's longest token: longer text is refused without tokenising it


def read_prompts(path: Path) -> dict[int, str]:
    """One prompt a line, by line number. Blank lines are skipped."""
    with reading(path):
        try:
            text = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
        if "\0" in text:
            raise ValueError("it is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    text = unicodedata.normalize("NFC", text)  # some editors store an accent apart from its letter
    # A space at the end of a prompt is rarely meant, and changes its last token.
    prompts = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not prompts:
        raise ValueError(f"{path} has no prompts; write one on each line")
    return prompts


def from_first_rank(value: T, device: torch.device) -> T:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box, 0, device=device)
    return box[0]


def typed_prompts(device: torch.device) -> Iterator[str]:
    """Yield, on every rank, the lines typed on the first, until the input ends."""
    while line := (read_line if is_first_rank() else wait_for_line)(device):
        if line.strip():
            yield line.strip()


def wait_for_line(device: torch.device) -> str | None:
    """Ctrl-C reaches every rank. The first one answers it by ending the input, which the others must stay to hear."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        while (line := from_first_rank(None, device)) == NOT_YET:
            pass
        return line
    finally:
        signal.signal(signal.SIGINT, handler)


def read_line(device: torch.device) -> str | None:
    """Meanwhile, tell the other ranks "not yet" often enough that their wait never times out."""
    typed = threading.Event()

    def beat() -> None:
        while dist.is_initialized() and not typed.wait(HEARTBEAT_SECONDS):
            from_first_rank(NOT_YET, device)

    heart = threading.Thread(target=beat)
    heart.start()
    try:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape") or None
    except KeyboardInterrupt:
        line = None
    finally:
        typed.set()
        heart.join()
    return from_first_rank(line, device)


@dataclass
class Encoder:
    """Turns prompts into tokens that the model can continue, or says why not."""

    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    chat: bool

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize

    def encode(self, prompt: str, earlier: Sequence[dict[str, str]] = (), reply: int = 1) -> list[int]:
        """The oldest of a chat's `earlier` turns are left out, as needed to keep room for a `reply` of that length."""
        history = list(earlier)
        if len(prompt) > self.context * MAX_CHARACTERS_PER_TOKEN:
            raise ValueError(f"the prompt has {len(prompt)} characters, but the context is {self.context} tokens")
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not UTF-8 text") from None
        tokens = self.tokenize(prompt, history)
        while history and len(tokens) + min(reply, self.context // 2) > self.context:
            del history[:2]
            tokens = self.tokenize(prompt, history)
        if len(tokens) >= self.context:
            raise ValueError(f"the prompt has {len(tokens)} tokens and leaves no room in the context of {self.context}")
        if max(tokens) >= self.config.get_text_config().vocab_size:
            raise ValueError(f"the prompt has the token {self.tokenizer.decode(max(tokens))}, which the model lacks")
        return tokens

    def tokenize(self, prompt: str, history: Sequence[dict[str, str]]) -> list[int]:
        if self.chat and prompt:
            messages = [*history, {"role": "user", "content": prompt}]
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            return self.tokenizer.encode(str(text), add_special_tokens=False)
        if tokens := self.tokenizer.encode(prompt):
            return tokens
        starts = [token for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if token is not None]
        if not starts:
            raise ValueError("this tokenizer has no token to start a text with; give a prompt")
        return starts[:1]

    def decode(self, prompt: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add. Some tokenizers drop the space at the start, unless they see what came before."""
        before = [] if self.chat else prompt[-8:]
        start, whole = (
            str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
            for ids in (before, before + tokens)
        )
        return whole[len(start) :]
