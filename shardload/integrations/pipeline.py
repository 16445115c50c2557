"""transformers' pipeline parallelism, for the models that it runs rightly."""

from typing import Any

import torch
from transformers.distributed.pipeline_parallel import PipelineIdentityLayer, apply_pipeline_parallelism

from shardload.boxes import share
from shardload.errors import LayoutError
from shardload.families.table import FAMILIES
from shardload.planning.layout import Layout

# Their layers also hand on the sparse attention's indices.
_PASS_INDICES = ("glm_moe_dsa",)


def check_pipeline(model: Any, layout: Layout) -> None:
    """A stage gets nothing but hidden states, and a model that passes on more would be silently wrong."""
    config, base = model.config, getattr(model, "model", None)
    parts = all(hasattr(base, name) for name in ("embed_tokens", "layers", "norm")) and hasattr(model, "lm_head")
    if not parts or config.model_type.removesuffix("_text") not in FAMILIES or model.is_remote_code():
        raise LayoutError(
            f"pp={layout.pp} needs a text-only model of a family whose layers are known to pass on nothing but "
            f"hidden states, and {type(model).__name__} is not one. Use tp and ep instead."
        )
    stages = [share(config.num_hidden_layers, layout.pp, stage) for stage in range(layout.pp)]
    if not all(stages):
        raise LayoutError(f"pp={layout.pp} is more than the model's {config.num_hidden_layers} layers. Lower pp.")
    if layout.stage_layers not in (None, counts := tuple(map(len, stages))):
        raise LayoutError(
            f"transformers divides these layers as {counts}, not {layout.stage_layers}. Leave out stage_layers."
        )
    indexers = getattr(config, "indexer_types", None)
    if indexers and (shared := [each.start for each in stages if indexers[each.start] != "full"]):
        raise LayoutError(f"Layer {shared[0]} would start a stage, but uses the indexer of the one before. Change pp.")


class _PassIndices(PipelineIdentityLayer):  # type: ignore[misc]
    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
        return hidden_states, None


def make_pipeline(model: Any, mesh: Any) -> None:
    model.base_model_prefix = "model"  # Llama 4's text model names one that it does not have
    apply_pipeline_parallelism(model, mesh)
    base = model.model
    if model.config.model_type in _PASS_INDICES:
        for index, layer in enumerate(base.layers):
            if isinstance(layer, PipelineIdentityLayer):
                base.layers[index] = _PassIndices()
    # Later stages get hidden states in place of embeddings, and Granite would scale those again.
    if mesh.get_local_rank() > 0 and hasattr(base, "embedding_multiplier"):
        base.embedding_multiplier = 1.0
