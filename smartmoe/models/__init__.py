"""Real models on smartmoe's layers: Hugging Face models, Megatron-DeepSpeed checkpoints, and generation."""

from smartmoe.models.generation import generate
from smartmoe.models.saving import save_pretrained
from smartmoe.models.stacks import ModelExperts
from smartmoe.parallel.patches import adapt_transformers

adapt_transformers(ModelExperts, save_pretrained, generate)  # here, so that unpickling a model does it too
