"""Notice experts whose output for one row depends on the other rows, so that they must get all rows at once.

Experts are called once with no rows, to learn their output's shape. In that call the rows are the only empty
dimension, so an operation across rows gives itself away, and no made-up row ever reaches an expert.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# Operations that keep the shape and work along one dimension, with the position of that argument.
ALONG = {
    **dict.fromkeys("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp".split(), 1),
    **dict.fromkeys("sort argsort flip".split(), 1),
    **dict.fromkeys("normalize roll diff".split(), 2),
}
STANCE = threading.RLock()  # the compiler's stance is shared by all threads


class MixingDetector(TorchFunctionMode):
    mixes = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.mixes = self.mixes or mixes_rows(getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result


def mixes_rows(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether this torch call works across the empty dimension of its arguments."""
    rows = next((each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and not each.numel()), None)
    if rows is None or name.startswith("new_") or name in ("to", "type_as"):  # these may read only its dtype
        return False
    if name in ALONG:
        dims = kwargs.get("dim", kwargs.get("dims", args[ALONG[name]] if len(args) > ALONG[name] else ()))
        return any(isinstance(dim, int) and rows.shape[dim] == 0 for dim in tree_leaves(dims))
    if name == "batch_norm":
        return bool(kwargs.get("training", args[5] if len(args) > 5 else False))
    if name == "scaled_dot_product_attention":
        return rows.shape[-2] == 0
    if name == "multi_head_attention_forward":
        return len(rows) == 0
    # A sum over the rows leaves no empty dimension, and a product of rows with rows has two.
    output = result[0] if isinstance(result, tuple) and result else result
    return isinstance(output, Tensor) and output.shape.count(0) != 1


@contextmanager
def watching_rows(parts: Iterable[nn.Module]) -> Iterator[MixingDetector]:
    """Watch a call with no rows. Batch norms among the experts' `parts` are known even if that call skips them."""
    detector, norms = MixingDetector(), [part for part in parts if isinstance(part, _BatchNorm)]
    detector.mixes = any(norm.training or norm.running_mean is None for norm in norms)
    counts = [(count, count.clone()) for norm in norms if (count := norm.num_batches_tracked) is not None]
    with STANCE, torch.compiler.set_stance("force_eager"), detector:
        yield detector
    for count, before in counts:  # it was no batch
        count.copy_(before)
