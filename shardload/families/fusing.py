"""Which modules engines fuse into one matrix. Such modules need one format, and in NVFP4 one global scale."""

import re
from collections.abc import Container, Iterable

from shardload.families.family import Family
from shardload.families.names import usual_name


def fused_name(name: str, family: Family) -> str:
    """Return a name that is the same for all weights that engines fuse with this one."""
    module = usual_name(name.removesuffix(".weight"), family)
    for pattern in family.fused:
        if found := re.search(rf"(^|\.)({pattern})$", module):
            return f"{module[: found.start()]}.{pattern}"
    return name


def split_groups(chosen: Container[str], names: Iterable[str], family: Family) -> list[list[str]]:
    """Return each group of fused weights among `names` of which some are `chosen` and some are not."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(fused_name(name, family), []).append(name)
    return [group for group in groups.values() if len({name in chosen for name in group}) == 2]
