"""Stopping at a checkpoint's first problem, or noting it and going on."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from shardload.errors import CheckpointError, LayoutError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Problems:
    """A load raises the first. `shardload check` collects them."""

    def __init__(self, collect: bool = False) -> None:
        self._collect = collect
        self.found: list[str] = []

    def attempt(
        self, step: Callable[Arguments, Result], *args: Arguments.args, **options: Arguments.kwargs
    ) -> Result | None:
        try:
            return step(*args, **options)
        except (CheckpointError, LayoutError) as error:
            if not self._collect:
                raise
            self.found.append(str(error))
            return None
