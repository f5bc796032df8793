"""Llama 4, whose block scales each token by its score before the expert, and hands every token to every expert.

Those that did not choose the expert are zeros there. Our block sends only the others.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from smartmoe.models.files import Stored
from smartmoe.models.hf_experts import ExpertsLayout, ExpertsSite
from smartmoe.models.stacks import plain_activation


class Llama4Moe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(tokens)
        ids = logits.topk(self.top_k).indices
        output = self.shared_expert(tokens)
        for choice in ids.split(1, dim=1):  # each has another input; the published models make a single choice
            score = scores.gather(1, choice)
            output = output + self.experts(tokens * score, choice, torch.ones_like(score))
        return output, logits


class Llama4Site(ExpertsSite):
    def install(self, model: nn.Module, weights: dict[str, Stored], device: torch.device, **layer: Any) -> None:
        super().install(model, weights, device, **layer)
        model.get_submodule(self.name.rpartition(".")[0]).__class__ = Llama4Moe


def llama4_sites(model: nn.Module) -> list[ExpertsSite]:
    sites: list[ExpertsSite] = []
    for name, block in model.named_modules():
        if type(block) is Llama4TextMoe:
            activation = plain_activation(f"{name}.experts.act_fn", block.experts.act_fn)
            layout = ExpertsLayout(("gate_up_proj", "down_proj"), transposed=True, gated=True, activation=activation)
            sites.append(Llama4Site(f"{name}.experts", block.experts, layout))
    return sites
