"""The names, and the form of experts, that a preset's export has."""

from collections.abc import Callable, Mapping

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.core.lazy import LazyTensor
from shardload.families.family import OUT_IN
from shardload.families.names import published_name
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
        return (stacking if stacks or stays_dense(module) else None) or UNSTACKED

    found = arranged(checkpoint, stacking_for, rules)
    return {published_name(name, model.family): values for name, values in found.items()}
