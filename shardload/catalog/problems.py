"""Raising or collecting the problems in a checkpoint."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from shardload.errors import CheckpointError, LayoutError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Problems:
    """Raises the first problem, as a load needs, or with `collect` lists them all, for `shardload check`."""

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
