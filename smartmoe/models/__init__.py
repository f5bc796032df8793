"""Real models on smartmoe's layers: Hugging Face models, Megatron-DeepSpeed checkpoints, and generation.

Reading a checkpoint
    folders.py        finds a model by its name or folder, whatever wrote it
    files.py          reads one file, without loading its tensors
    quantised.py      turns quantised weights back into floats
    megatron.py       reads Megatron-DeepSpeed's layout, for the model in megatron_gpt.py
    tokenizer.py      finds the model's tokenizer
Building a model
    loading.py        `from_pretrained` and `replace_mlps`
    opening.py        has transformers load every weight that is not spread over ranks
    stacks.py         what the three kinds of layer below have in common
    hf_experts.py     the layer that replaces a Hugging Face model's experts
    llama4.py         the block round that layer, for Llama 4
    upcycle.py        the layer that turns a dense MLP into experts
    split.py          the layer that divides a dense MLP among the ranks
    mlps.py           finds a dense model's MLPs, by the names in mlp_parts.py
    plug_in.py        smartmoe inside transformers' own expert parallelism
Using it
    adapters.py       prepares a model for any of PEFT's adapters
    lora.py           hands PEFT's adapters to a Hugging Face model's experts
    low_rank.py       applies them there
    routers.py        gives Hugging Face's routers a loss that `balance_loss` collects
    balance.py        puts the balance loss where trainers look for it
    resuming.py       lets `load_state_dict` take a saved folder's names, as `Trainer` needs
    generation.py     keeps the ranks in step in `generate`
    saving.py         `save_pretrained`
    converting.py     `smartmoe convert`
    writer.py         writes the folder for both of those
    counterparts.py   saves an upcycled model as the MoE architecture of transformers that it equals
    remote_code.py    saves any other with its own code, which is modeling_upcycled.py
"""

from smartmoe.models import adapters, lora
from smartmoe.models.generation import generate
from smartmoe.models.hf_experts import TransformersExperts
from smartmoe.models.resuming import load_sharded_checkpoint
from smartmoe.models.saving import save_pretrained
from smartmoe.models.stacks import ModelExperts
from smartmoe.parallel.patches import adapt_peft, adapt_resuming, adapt_transformers, prepare_for_adapters

# Here, so that unpickling a model does it too.
adapt_transformers(ModelExperts, save_pretrained, generate)
adapt_resuming(load_sharded_checkpoint)
adapt_peft(TransformersExperts, lora)
prepare_for_adapters(adapters)
