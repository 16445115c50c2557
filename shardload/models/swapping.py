"""Replacing some entries of a dict, such as an object's attributes or a module's parameters, for a block."""

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def swapped(holder: MutableMapping[str, Any], /, **values: Any) -> Iterator[None]:
    before = {key: holder[key] for key in values if key in holder}
    holder.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            del holder[key]
        holder.update(before)
