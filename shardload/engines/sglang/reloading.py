"""SGLang's layers, laid out as stored for the length of an update. Some may keep what they hold."""

from collections.abc import Collection

import torch
from sglang.srt.model_executor.model_runner_components.weight_updater import _discard_pending_weight_halves
from sglang.srt.model_loader.loader import device_loading_context
from sglang.srt.model_loader.utils import set_default_torch_dtype

from shardload import devices
from shardload.engines.sglang.layers import BlankLayer, ServingLayer, place_parameters
from shardload.engines.storages import address_of, sample_of, storage_bytes
from shardload.errors import LayoutError, listing

_READ_WHILE_LOADING = ".kv_b_proj"  # latent attention derives its own matrices from the stored form


class LayerReload:
    """A `Reload` in the layers' own memory. Only the repacking of one layer at a time needs more."""

    def __init__(
        self, model: torch.nn.Module, layers: list[BlankLayer], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._model, self._layers, self._device, self._dtype = model, layers, device, dtype
        self.added_bytes = place_parameters(layers)
        self.is_whole = True
        self.has_written = False
        """It is set at each start, and cleared by whoever knows the weights to be right."""
        self.was_discarded = False
        """SGLang has released the weights since they were last written, and kept no copy."""
        self._serving: dict[BlankLayer, ServingLayer] = {}
        """The layers that are revived now."""
        self._repacked: dict[BlankLayer, list[torch.Tensor]] = {}
        """The layers whose memory does not hold the stored bytes, each with the tensors that a load fills."""
        self._frozen: dict[BlankLayer, list[torch.Tensor]] = {}
        """Those of them that keep their weights, each with the bytes of those tensors' storages on the host."""

    def start(self) -> None:
        self.abandon()
        devices.synchronize(self._device)
        self._serving = {layer: ServingLayer(layer) for layer in self._layers}
        self.is_whole, self.has_written = False, True
        for layer in self._layers:
            layer.revive()
        _discard_pending_weight_halves(self._model)
        devices.synchronize(self._device)

    def finish(self) -> None:
        for layer, serving in list(self._serving.items()):
            if layer in self._frozen:
                for tensor, contents in zip(self._repacked[layer], self._frozen[layer], strict=True):
                    storage_bytes(tensor).copy_(contents)
            else:
                self._repack(layer, serving)
            self._serving.pop(layer).restore()
        devices.synchronize(self._device)
        self.is_whole, self.was_discarded = True, False

    def abandon(self) -> None:
        """Give the layers their serving tensors back after a failure, whatever those now hold."""
        while self._serving:
            self._serving.popitem()[1].restore()

    def check_can_keep(self, names: Collection[str]) -> None:
        if not self.is_whole or self.was_discarded:
            cause = "SGLang has released its weights" if self.is_whole else "The last update failed halfway"
            raise LayoutError(f"{cause}, so {listing(sorted(names), 3)} cannot be kept. Send those too.")

    def freeze_repacked(self, kept: Collection[int], written: Collection[int]) -> set[int]:
        """Leave the repacked layers that have a `kept` storage out of the next reloads. Return their storages."""
        layers = [layer for layer in self._repacked if _storages_of(layer) & set(kept)]
        needed = [layer for layer in layers if layer.name.endswith(_READ_WHILE_LOADING)]
        if mixed := [layer.name for layer in layers if layer in needed or _storages_of(layer) & set(written)]:
            raise LayoutError(
                f"The sync leaves out weights of {listing(mixed, 3)} that an earlier sync wrote. SGLang has repacked "
                "them, and needs them again for this update. Select all of such a layer."
            )
        self._frozen = {
            layer: [storage_bytes(tensor).to("cpu", copy=True) for tensor in self._repacked[layer]] for layer in layers
        }
        return set().union(*map(_storages_of, layers))

    def _repack(self, layer: BlankLayer, serving: ServingLayer) -> None:
        samples = [(parameter.data, sample_of(parameter.data)) for parameter in layer.parameters]
        with set_default_torch_dtype(self._dtype), device_loading_context(layer.module, self._device):
            layer.module.quant_method.process_weights_after_loading(layer.module)  # type: ignore[union-attr, operator]
        filled = serving.take_results()
        if not all(sample_of(data).equal(sample) for data, sample in samples):
            self._repacked[layer] = filled


def _storages_of(layer: BlankLayer) -> set[int]:
    return {address_of(parameter.data) for parameter in layer.parameters}
