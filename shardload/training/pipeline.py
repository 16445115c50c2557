"""Pipeline parallelism through transformers, for the models that it is known to run correctly."""

from typing import Any

import torch

from shardload.boxes import share
from shardload.errors import LayoutError
from shardload.families.table import FAMILIES
from shardload.ranks.process import default_group
from shardload.sharding.layout import Layout
from shardload.versions import require


def check_pipeline(model: Any, layout: Layout) -> None:
    """Refuse a pipeline that would be silently wrong. A stage gets only hidden states, and some models need more."""
    config = model.config
    pipelined = [name for name, family in FAMILIES.items() if family.pipelined]
    if config.model_type not in pipelined or not hasattr(model, "lm_head") or model.is_remote_code():
        raise LayoutError(
            f"pp={layout.pp} needs a text-only model that transformers' pipeline is known to run correctly "
            f"({', '.join(pipelined)}), and {type(model).__name__} is not one. Use tp and ep instead."
        )
    stages = [share(config.num_hidden_layers, layout.pp, stage) for stage in range(layout.pp)]
    if not all(stages):
        raise LayoutError(f"pp={layout.pp} is more than the model's {config.num_hidden_layers} layers. Lower pp.")
    if config.num_hidden_layers % layout.pp:  # older versions give the whole remainder to the last stage
        require(
            "transformers", f"Cutting {config.num_hidden_layers} layers into {layout.pp} stages", "5.24", LayoutError
        )
    job = default_group()
    if max(layout.world_size, job.size() if job else 1) > layout.pp:  # older versions send to the wrong ranks
        require("transformers", "A pipeline stage of several ranks", "5.18", LayoutError)
    if layout.stage_layers not in (None, counts := tuple(map(len, stages))):
        raise LayoutError(
            f"transformers divides these layers as {counts}, not {layout.stage_layers}. Leave out stage_layers."
        )
    indexers = getattr(config, "indexer_types", None)
    if indexers and (shared := [stage.start for stage in stages if indexers[stage.start] != "full"]):
        raise LayoutError(f"Layer {shared[0]} would start a stage, but uses the indexer of the one before. Change pp.")


class _AbsentLayer(torch.nn.Identity):
    """Stands in for another stage's layer.

    A model takes positions and mask sizes from the cache of its first layer of each type. Left empty, that would
    put every new token at position 0, so the stand-in for such a layer caches one number a token.
    """

    def __init__(self, counts_tokens_for: int | None, passes_indices: bool) -> None:
        super().__init__()
        self._cache_index, self._passes_indices = counts_tokens_for, passes_indices

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        cache = kwargs.get("cache", kwargs.get("past_key_values"))  # transformers 5.24 renamed it
        if cache is not None and self._cache_index is not None:
            tally = hidden_states.new_zeros(len(hidden_states), 1, hidden_states.shape[1], 1)
            cache.update(tally, tally, self._cache_index)
        return (hidden_states, None) if self._passes_indices else hidden_states


def make_pipeline(model: Any, mesh: Any) -> None:
    from transformers.distributed.pipeline_parallel import PipelineIdentityLayer, apply_pipeline_parallelism

    model.base_model_prefix = "model"  # Llama 4's text model names one that it does not have
    apply_pipeline_parallelism(model, mesh)
    base, config, family = model.model, model.config, FAMILIES[model.config.model_type]
    types = list(getattr(config, "layer_types", None) or ["full_attention"])
    firsts = {types.index(layer_type) for layer_type in types}
    for index, layer in enumerate(base.layers):
        if isinstance(layer, PipelineIdentityLayer):
            base.layers[index] = _AbsentLayer(index if index in firsts else None, family.passes_indices)
    # Later stages get hidden states in place of embeddings, and Granite would scale those again.
    if mesh.get_local_rank() > 0 and hasattr(base, "embedding_multiplier"):
        base.embedding_multiplier = 1.0
