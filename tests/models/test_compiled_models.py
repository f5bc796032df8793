"""Models of transformers under `torch.compile(fullgraph=True)`. The same model in eager code is the reference."""

from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tiny_models import tiny, tokens_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import smartmoe
from smartmoe.sharded import local


def results_of(model, run):
    results, mask = [], torch.ones_like(tokens_of(dist.get_rank()))
    for step in range(2):
        ids, mask[0, -1 - step] = (tokens_of(dist.get_rank()) + 7 * step) % 384, 0
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = run(ids, attention_mask=mask, labels=ids, use_cache=False).loss
        loss.backward()
        loads = [load.experts for load in smartmoe.load_statistics(model).values()]
        results.append((loss.detach(), [local(weight.grad) for weight in model.parameters()], loads))
        model.zero_grad()
    return results


def whole_model(folder, family):
    torch.compiler.reset()
    model = smartmoe.from_pretrained(folder, **({"num_experts": 4} if family == "llama" else {})).train()
    if checkpointed := family == "llama":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    copy = deepcopy(model)
    fast = torch.compile(copy, backend="aot_eager", fullgraph=True)
    # Transformers' own attention needs this inside a checkpoint.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=checkpointed):
        assert_close(results_of(copy, fast), results_of(model, model))


def blocks_under_fsdp(folder, family):
    torch.compiler.reset()
    counter, models = CompileCounterWithBackend("aot_eager"), [smartmoe.from_pretrained(folder).train() for _ in "ab"]
    for block in models[0].model.layers:
        block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    for model in models:
        smartmoe.shard_experts(model)
        for unit in *model.model.layers, model:
            fully_shard(unit)
    assert_close(*(results_of(model, model) for model in models))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("case", "family"), [(whole_model, "qwen3_moe"), (whole_model, "llama"), (blocks_under_fsdp, "qwen3_moe")]
)
def test_there_is_no_graph_break(case, family, tmp_path):
    tiny(family, **({} if family == "llama" else {"num_experts": 4, "mlp_only_layers": []})).save_pretrained(tmp_path)
    on_ranks(2, case, tmp_path, family, seconds=120)
