"""Expert-parallel Mixture-of-Experts layers that hide the all-to-all behind the experts."""

from importlib import import_module
from typing import Any

from smartmoe import gates
from smartmoe.distributed import DistributedGroupedDataParallel
from smartmoe.experts.activations import Pure
from smartmoe.experts.linear import FMoELinear
from smartmoe.experts.mlp import StackedMLP
from smartmoe.layers import FMoE
from smartmoe.layers.balance import attach_balance_loss, balance_loss, load_statistics
from smartmoe.layers.padding import follow_attention_mask
from smartmoe.layers.serving import serving
from smartmoe.parallel import patches
from smartmoe.parallel.clipping import clip_grad_norm_
from smartmoe.parallel.fsdp import shard_experts
from smartmoe.parallel.interleave import interleave
from smartmoe.parallel.rebalancing import rebalance
from smartmoe.parallel.scaling import GradScaler
from smartmoe.parallel.state.share import local_state_dicts
from smartmoe.routed import RoutedExperts
from smartmoe.transformer import FMoETransformerMLP

patches.attach()
patches.offer_expert_parallelism("smartmoe", "smartmoe.models.plug_in:SmartMoeEP")

_LAZY = {  # these modules are slow to import
    "record": "trace.recorder",
    "MLPParts": "models.mlp_parts",
    "from_pretrained": "models.loading",
    "load_tokenizer": "models.tokenizer",
    "replace_mlps": "models.loading",
    "has_checkpoint": "checkpoint",
    "load_checkpoint": "checkpoint",
    "load_fastmoe_checkpoint": "checkpoint",
    "save_checkpoint": "checkpoint",
}

__all__ = [
    "DistributedGroupedDataParallel",
    "FMoE",
    "FMoELinear",
    "FMoETransformerMLP",
    "GradScaler",
    "Pure",
    "RoutedExperts",
    "StackedMLP",
    "attach_balance_loss",
    "balance_loss",
    "clip_grad_norm_",
    "follow_attention_mask",
    "gates",
    "interleave",
    "load_statistics",
    "local_state_dicts",
    "rebalance",
    "serving",
    "shard_experts",
    *_LAZY,
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'smartmoe' has no attribute {name!r}")
    return getattr(import_module(f"smartmoe.{_LAZY[name]}"), name)
