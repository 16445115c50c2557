"""The names, and the form of experts, that a preset's export has."""

from collections.abc import Callable, Mapping

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.lazy import LazyTensor
from shardload.core.rearranging import substituted
from shardload.errors import warn
from shardload.families.family import OUT_IN
from shardload.families.names import published_name
from shardload.models.counterparts import match
from shardload.models.translation import as_saved
from shardload.sharding.match import UNSTACKED, arranged


def published(
    checkpoint: Checkpoint,
    is_quantized: bool,
    keeps_bmm: bool,
    rules: Mapping[str, str] | None,
    stays_dense: Callable[[str], bool] = lambda module: False,
) -> dict[str, LazyTensor]:
    """Return the weights under their family's published names. Quantized experts are mostly modules of their own."""
    model = checkpoint.model_config
    stacking = model.family.published_stacking
    stacks = not is_quantized or (keeps_bmm and stacking != OUT_IN)

    def stacking_for(module: str) -> str | None:
        # Nothing says how an unlisted family is published, so its unquantized weights keep their form.
        if not is_quantized and not model.is_listed:
            return None
        return stacking if stacking and (stacks or stays_dense(module)) else UNSTACKED

    saved, translation = as_saved(checkpoint, rules)
    found = arranged(saved, stacking_for, rules)
    if saved is not checkpoint:
        sources, left_over = match(checkpoint, saved, rules, translation)
        # What transformers computes from several weights keeps the model's name, under which it loads too.
        views = {name: values for name, values in found.items() if all(part.name in sources for part in values.sources)}
        found = left_over | {name: substituted(values, sources) for name, values in views.items()}
    elif translation.advice and model.is_saved and "auto_map" not in checkpoint.config:
        warn(f"The export keeps the names of {checkpoint.source}. {translation.advice}", stacklevel=2)
    return {published_name(name, model.family): values for name, values in found.items()}
