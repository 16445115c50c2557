"""vLLM's direct reload, in which some layers may keep what they hold.

A reload views every parameter as it is stored, and afterwards repacks it for its kernel. Repacking cannot be undone,
so a repacked layer that is to keep its weights has to be left out of both.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import direct_reload_active

from shardload.engines.storages import address_of, sample_of, storage_bytes
from shardload.engines.vllm.condition import Condition
from shardload.engines.vllm.hooks import MODEL_ATTRIBUTES, check_attributes
from shardload.errors import LayoutError, listing

_HALFWAY = "The last update failed halfway"


class _SavedTensor(NamedTuple):
    tensor: torch.Tensor
    data: torch.Tensor
    attributes: dict[str, Any]
    contents: torch.Tensor
    """The bytes of its storage, on the host."""


class DirectReload:
    """Storages are known by their addresses, which a reload keeps."""

    def __init__(self, model: Any, vllm_config: Any, device: torch.device, condition: Condition) -> None:
        self._model, self._vllm_config, self._device, self._condition = model, vllm_config, device, condition
        self._samples: dict[int, torch.Tensor] = {}
        """Some bytes of each storage, from before it was last repacked."""
        self._frozen: list[torch.nn.Module] = []
        self._saved: list[_SavedTensor] = []

    @property
    def damage(self) -> str | None:
        """Why the weights are not whole, if they are not. A reload of vLLM's own may have failed too."""
        return _HALFWAY if direct_reload_active(self._model) else self._condition.damage

    def start(self) -> None:
        with set_current_vllm_config(self._vllm_config):
            start_reload(self._model)
        self._condition.damage = _HALFWAY

    @torch.no_grad()
    def finish(self) -> None:
        for tensor, data, attributes, contents in self._saved:
            tensor.data = data
            vars(tensor).clear()
            vars(tensor).update(attributes)
            storage_bytes(data).copy_(contents)
        frozen = {address_of(saved.data) for saved in self._saved}
        self._samples |= {address: sample for address, sample in self._sampled() if address not in frozen}
        check_attributes(self._model, MODEL_ATTRIBUTES)
        layers = self._model._ckpt_modules  # a list of pairs in vLLM 0.35, and then a mapping
        reloaded = [(name, layer) for name, layer in dict(layers).items() if layer not in self._frozen]
        self._model._ckpt_modules = type(layers)(reloaded)
        try:
            with set_current_vllm_config(self._vllm_config):
                finish_reload(self._model, self._vllm_config.model_config, self._device)
        finally:
            self._model._ckpt_modules = layers
        self._condition.damage = None

    def check_can_keep(self, names: Collection[str]) -> None:
        """Raise unless the present values of these tensors can be read."""
        listed = listing(sorted(names), 3)
        if self.damage:
            raise LayoutError(f"{self.damage}, so {listed} cannot be kept. Send those too.")
        self._condition.check_awake(f"to keep {listed}, which an earlier sync wrote and this one leaves out")

    def freeze_repacked(self, kept: Collection[int], written: Collection[int]) -> set[int]:
        """Leave the layers that have repacked a `kept` storage out of the next reloads. Return their storages."""
        now = dict(self._sampled()) if kept else {}
        repacked = {address for address in kept if address not in now or not now[address].equal(self._samples[address])}
        layers = {name: layer for name, layer in self._model.named_modules() if _storages_of(layer) & repacked}
        if mixed := [name for name, layer in layers.items() if not _storages_of(layer).isdisjoint(written)]:
            raise LayoutError(
                f"The sync brings a part of {listing(mixed, 3)}, and leaves out a part that an earlier sync wrote. "
                "vLLM has repacked the two as one, so it cannot keep that part. Select all of such a layer, or none."
            )
        self._frozen = list(layers.values())
        self._saved = [
            _SavedTensor(tensor, tensor.data, dict(vars(tensor)), storage_bytes(tensor).to("cpu", copy=True))
            for layer in self._frozen
            for tensor in _tensors_of(layer)
        ]
        return {address_of(saved.data) for saved in self._saved}

    def _sampled(self) -> Iterator[tuple[int, torch.Tensor]]:
        for layer in self._model.modules():
            for tensor in _tensors_of(layer):
                yield address_of(tensor), sample_of(tensor)


def _tensors_of(layer: torch.nn.Module) -> list[torch.Tensor]:
    tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    return [tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta]


def _storages_of(layer: torch.nn.Module) -> set[int]:
    return set(map(address_of, _tensors_of(layer)))
