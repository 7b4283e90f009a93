"""transformers collects hidden states by hooks that cannot be pickled."""

from collections.abc import Callable
from typing import Any

from torch import nn

_HAS_HOOKS = "_output_capturing_hooks_installed"  # without it, transformers installs them anew


class _LeftOutOfCopies:
    def __init__(self, hook: Callable[..., Any] | None = None) -> None:
        self.hook = hook

    def __call__(self, *arguments: Any) -> Any:
        return self.hook and self.hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _hooks_of(module: nn.Module) -> dict[int, Any]:
    """Its forward hooks. Only a hook's handle leads to them."""
    with module.register_forward_hook(_LeftOutOfCopies()) as handle:
        hooks: dict[int, Any] | None = handle.hooks_dict_ref()
    assert hooks is not None
    return hooks


class Picklable(nn.Module):
    """A module that may hold parts of such a model. Its copies lack those hooks."""

    def __getstate__(self) -> dict[str, Any]:
        for hooks in map(_hooks_of, self.modules()):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__module__", "").startswith("transformers."):
                    hooks[key] = _LeftOutOfCopies(hook)
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for module in self.modules():
            vars(module).pop(_HAS_HOOKS, None)
            hooks = _hooks_of(module)
            for key, hook in list(hooks.items()):
                if isinstance(hook, _LeftOutOfCopies):
                    del hooks[key]
