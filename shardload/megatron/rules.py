"""What a row of the table can say about one of Megatron's keys, and which rows of which weights that makes it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardload.boxes import moved
from shardload.errors import CheckpointError
from shardload.families.config import ModelConfig

ALTERNATING = "alternating"
"""In place of a number of groups: each section gives one row in turn."""


class RowSection(NamedTuple):
    """Some rows with one meaning. Megatron may store them under a key of their own, which ends in `label`."""

    label: str
    size: tuple[str, ...] = ()
    """The config keys whose product it is. The sections that have none share what the others leave."""


class RowOrder(NamedTuple):
    """A tensor's rows are some groups, and each group has its share of every section in turn."""

    sections: tuple[RowSection, ...]
    groups: str = ""
    """The config key that counts them, if there is more than one."""


class Flag(NamedTuple):
    """A condition on the config."""

    key: str
    default: bool = False
    wanted: bool = True

    def holds(self, model: ModelConfig) -> bool:
        return bool(next(iter(model.stated(self.key)), self.default)) == self.wanted


PADDING = RowSection("padding")
AS_IT_IS = RowOrder((RowSection("all"),))


@dataclass(frozen=True, eq=False)
class KeyRule:
    weights: Mapping[str, RowOrder]
    """Hugging Face's weights, with the sections that each has. A name has "{expert}" unless experts are stacked."""
    order: RowOrder = AS_IT_IS
    """The key's own rows."""
    only_if: Flag | None = None


class RowRun(NamedTuple):
    """Some of a key's rows are `rows` of the weight `name`, which has `height` in all. Padding has no name."""

    own: range
    name: str
    rows: range
    height: int


def row_runs(rule: KeyRule, label: str, height: int, model: ModelConfig) -> list[RowRun]:
    """Return where all `height` rows of a key belong. With a `label`, the key has only that section."""
    order = rule.order
    if label:
        order = RowOrder(tuple(section for section in order.sections if section.label == label))
    sizes = _sizes(rule.order, order, height, model)
    own_spans = list(_spans(order, sizes, model))
    runs = [RowRun(own, "", indices, len(indices)) for section, indices, own in own_spans if section == PADDING]
    for name, their_order in rule.weights.items():
        their_height = sum(sizes[section] for section in their_order.sections)
        for section, indices, rows in _spans(their_order, sizes, model):
            for own_section, own_indices, own in own_spans:
                start, stop = max(indices.start, own_indices.start), min(indices.stop, own_indices.stop)
                if own_section == section and start < stop:
                    own_rows = moved(range(start, stop), own.start - own_indices.start)
                    runs.append(
                        RowRun(own_rows, name, rows[start - indices.start : stop - indices.start], their_height)
                    )
    return runs


def size_of(model: ModelConfig, key: str) -> int:
    size = model.implied_size(key)
    if size is None:
        raise CheckpointError(f"it needs the config's {key}, which is not given")
    return size


def _sizes(whole: RowOrder, own: RowOrder, height: int, model: ModelConfig) -> dict[RowSection, int]:
    sizes = {section: math.prod(size_of(model, key) for key in section.size) for section in whole.sections}
    stated = sum(sizes[section] for section in own.sections if section.size)
    sharing = sum(not section.size for section in own.sections)
    share = max(0, height - stated) // max(1, sharing)
    if stated + share * sharing != height:
        keys = dict.fromkeys(key for section in own.sections for key in section.size)
        expected = f"the config's {' and '.join(keys)} make it {stated}" if keys else f"{sharing} does not divide that"
        raise CheckpointError(f"it has {height} rows, but {expected}")
    return {section: sizes[section] if section.size else share for section in whole.sections}


def _spans(
    order: RowOrder, sizes: Mapping[RowSection, int], model: ModelConfig
) -> Iterator[tuple[RowSection, range, range]]:
    """Yield each section's indices, some at a time, with the rows in which they lie."""
    if order.groups == ALTERNATING:
        count = len(order.sections)
        for turn, section in enumerate(order.sections):
            yield section, range(sizes[section]), range(turn, count * sizes[section], count)
        return
    groups = size_of(model, order.groups) if order.groups else 1
    row = 0
    for group in range(groups):
        for section in order.sections:
            length, extra = divmod(sizes[section], groups)
            if extra:
                raise CheckpointError(f"the config's {order.groups} of {groups} does not divide its heads")
            yield section, range(group * length, (group + 1) * length), range(row, row + length)
            row += length
