"""Letting a copy of a parallel module run its own weights.

transformers makes a module parallel by replacing its `forward` with a closure over the module. A deep copy, such as
peft makes of `modules_to_save`, keeps that closure, and so would run the original. A method follows the copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from shardload.errors import LayoutError
from shardload.training.sharded_experts import is_experts_module


@contextmanager
def bind_forwards(model: nn.Module) -> Iterator[None]:
    """Turn each `forward` that the block puts on a module into a method of that module."""
    before = {module: vars(module).get("forward") for module in model.modules()}
    yield
    for module in model.modules():
        if vars(module).get("forward") is not before.get(module):
            module.forward = MethodType(_as_method(module.forward, module), module)


def share_forward(original: nn.Module, replacement: nn.Module) -> None:
    """Make a module that takes another's place parallel in the same way."""
    forward = vars(original).get("forward")
    if isinstance(forward, MethodType):
        replacement.forward = MethodType(forward.__func__, replacement)
    if "config" in vars(original):  # older versions of transformers keep a style's sizes here
        replacement.config = original.config


def _as_method(forward: Callable[..., Any], original: nn.Module) -> Callable[..., Any]:
    def parallel_forward(module: nn.Module, *args: Any, **options: Any) -> Any:
        if module is original:
            return forward(*args, **options)
        if is_experts_module(module):  # their closure reaches the original through an object of transformers'
            raise LayoutError(
                "A copy of experts that transformers has shared out would still run the original's weights. Leave "
                "them out of modules_to_save, and name their stacks in target_parameters."
            )
        return _rebound(forward, original, module)(*args, **options)

    return parallel_forward


def _rebound(value: Any, original: nn.Module, copy: nn.Module) -> Any:
    """Return a module, method or closure with `copy` wherever it has `original`."""
    if value is original:
        return copy
    if isinstance(value, MethodType) and value.__self__ is original:
        return MethodType(value.__func__, copy)
    if isinstance(value, FunctionType) and value.__closure__:
        cells = tuple(CellType(_rebound(cell.cell_contents, original, copy)) for cell in value.__closure__)
        return FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
    return value
