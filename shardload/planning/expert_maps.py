"""Matching a layout's `expert_map` to the model's layers."""

from typing import cast

from shardload.errors import LayoutError, listing
from shardload.planning.layout import ExpertMap, Slots


def maps_by_layer(given: ExpertMap, moe_layers: list[int], layer_count: int) -> dict[int, Slots]:
    """Return the map of each layer. Those from `layer_count` on are MTP layers, for which a map is optional."""
    if not moe_layers:
        raise LayoutError("expert_map needs routed experts, and this checkpoint has none. Leave it out.")
    if isinstance(given, tuple) and not any(isinstance(each, tuple) for entry in given for each in entry):
        return dict.fromkeys(moe_layers, cast(Slots, given))
    required = [layer for layer in moe_layers if layer < layer_count]
    every_layer = range(max(layer_count, moe_layers[-1] + 1))
    if isinstance(given, tuple):
        numberings = (range(layer_count), required, every_layer, moe_layers)
        numbering = next((each for each in numberings if len(each) == len(given)), None)
        if numbering is None:
            raise LayoutError(
                f"expert_map has {len(given)} layers, but the model has {layer_count}, of which "
                f"{len(required)} have experts. Give a map for each, or a dict by layer number."
            )
        given = dict(zip(numbering, cast(tuple[Slots, ...], given), strict=True))
    if strays := [layer for layer in given if layer not in every_layer]:
        raise LayoutError(f"expert_map has layer {listing(strays)}, but the layers are 0 to {every_layer[-1]}.")
    if omitted := [layer for layer in required if layer not in given]:
        raise LayoutError(f"expert_map omits layer {listing(omitted)}. Give every MoE layer a map.")
    return given
