"""Modes, and what it takes to write a torch device in Python."""

from accelshim._torch_private import lazy

NAMES = {
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "pop_function_mode": "torch.overrides:_pop_mode",
    "push_function_mode": "torch.overrides:_push_mode",
}

__getattr__ = lazy(globals(), NAMES)
