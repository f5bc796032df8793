"""Tiny random models of each family, the Megatron-DeepSpeed checkpoints, and what tests compare them by."""

import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM
from transformers.utils import logging

from smartmoe.routed import routed_layers

logging.disable_progress_bar()

# Trained for this project with Megatron-DeepSpeed, which also computed the outputs in each expected.safetensors.
MEGATRON = Path(__file__).parent / "megatron"
MAIN = "global_step200/mp_rank_00_model_states.pt"

COMMON = {"vocab_size": 384, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
COMMON |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0, "max_position_embeddings": 64}
LLAMA = {"intermediate_size": 20, "num_key_value_heads": 2}
MOE = LLAMA | {"num_experts_per_tok": 2}
DENSE = {
    "bert": {"intermediate_size": 20},
    "gpt2": {},
    "opt": {"ffn_dim": 20, "word_embed_proj_dim": 16},
    "opt post-norm": {"ffn_dim": 20, "word_embed_proj_dim": 8, "do_layer_norm_before": False, "enable_bias": False},
    "bloom": {},
    "bloom slow": {"slow_but_exact": True, "pretraining_tp": 2},
    "llama": LLAMA,
    "llama with bias": LLAMA | {"mlp_bias": True, "tie_word_embeddings": True},
    "phi3": LLAMA,  # one linear for the gate and the up projection
}
SPARSE = {
    "mixtral": MOE | {"num_local_experts": 5},
    "qwen2_moe": MOE | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": MOE | {"num_experts": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "olmoe": MOE | {"num_experts": 12},
    "nemotron_h": MOE  # experts without a gate
    | {"n_routed_experts": 3, "moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 8, "head_dim": 8}
    | {"layers_block_type": ["attention", "moe"]},
    "granitemoe": MOE | {"num_local_experts": 4, "tie_word_embeddings": True},
    "deepseek_v3": MOE
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    "llama4_text": MOE | {"num_local_experts": 4, "intermediate_size_mlp": 12, "head_dim": 8, "moe_layers": [1]},
    "gpt_oss": MOE | {"num_local_experts": 4, "head_dim": 8, "swiglu_limit": 1.0, "max_position_embeddings": 131072},
}


def auto_class(family):
    return AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM


def tiny(family, **changes):
    """The same model on every rank, with weights large enough that a wrong bias or activation shows."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family.split()[0], **COMMON | (DENSE | SPARSE).get(family, {}) | changes)
    model = auto_class(family).from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def tokens_of(rank):
    return torch.randint(1, 372, (2, 5 + rank), generator=torch.Generator().manual_seed(rank))


def greedy(model, ids, length):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False)


def assert_same_outputs(model, reference, rank):
    """Each rank has its own prompt, and stops at its own length."""
    ids = tokens_of(rank)
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, reference(ids).logits, atol=1e-4, rtol=1e-4)
    if reference.can_generate():
        assert greedy(model, ids, 2 + rank).equal(greedy(reference, ids, 2 + rank))


def loss_of(model, rank):
    ids = tokens_of(rank)
    return model(ids, labels=ids).loss


def step_alone(model):
    """One step of plain SGD at rate 1 on all ranks' tokens, which leaves every gradient in the weights."""
    ranks = dist.get_world_size()
    (sum(loss_of(model, rank) for rank in range(ranks)) / ranks).backward()
    torch.optim.SGD(model.parameters(), 1).step()


def step_together(model, wrapper):
    wrapped = wrapper(model)
    loss_of(wrapped, dist.get_rank()).backward()
    if hasattr(wrapped, "allreduce_params"):
        wrapped.allreduce_params()
    torch.optim.SGD(model.parameters(), 1).step()


def local_experts(model):
    return [len(next(layer.experts.parameters())) for _, layer in routed_layers(model)]


def copy_of(name, folder):
    return Path(shutil.copytree(MEGATRON / name, folder))


def error_of(function, *args, **kwargs):
    """The message of the ValueError or OSError that the call must raise."""
    try:
        function(*args, **kwargs)
    except (ValueError, OSError) as error:
        return str(error)
    raise AssertionError("nothing was raised")
