"""Collectives that autograd can follow."""

from typing import Any

import torch
import torch.distributed as dist


class FanOut(torch.autograd.Function):
    """Passes on inputs that every rank has. Each does part of the work on them, so their gradients are summed."""

    @staticmethod
    def forward(context: Any, group: dist.ProcessGroup, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.group = group
        return tuple(tensor.view_as(tensor) for tensor in inputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *(summed(gradient, context.group) for gradient in gradients)


class FanIn(torch.autograd.Function):
    """Sums the ranks' partial results. Every rank then computes the same loss, so the gradient passes unchanged."""

    @staticmethod
    def forward(context: Any, group: dist.ProcessGroup, partial: torch.Tensor) -> torch.Tensor:
        return summed(partial, group)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


class AllToAll(torch.autograd.Function):
    """Sends rows to each rank, in rank order, with these counts. Their gradients go back the same way."""

    @staticmethod
    def forward(
        context: Any, group: dist.ProcessGroup, rows: torch.Tensor, sent: list[int], received: list[int]
    ) -> torch.Tensor:
        context.group, context.counts = group, (received, sent)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, None, None]:
        return None, AllToAll.apply(context.group, gradient, *context.counts), None, None


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * context.factor, None


def summed(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
