"""Hides work that is no part of the model, such as timing the experts, from the tools that intercept operators."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode


@contextmanager
def unobserved() -> Iterator[None]:
    """Pause the caller's function and dispatch modes. Those that play the device, and say so by `is_infra_mode`, stay.

    Whatever differs between two calls with the same input belongs in here. Selective checkpointing expects a recomputed
    forward to repeat the operators of the first, and a FLOP counter should count only the model.
    """
    with ExitStack() as stack:  # torch has no public way to pause a mode
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        if _get_current_dispatch_mode():
            for mode in reversed(stack.enter_context(_disable_current_modes())):
                if mode.is_infra_mode():
                    stack.enter_context(mode)
        yield
