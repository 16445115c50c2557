"""JSON files as people and their editors save them."""

import json
from pathlib import Path
from typing import Any

from shardload.errors import CheckpointError, ShardloadError
from shardload.storage.files import File

_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` in its folder",
    b"<!doctype": "an HTML page, such as a login or error page. Download it again",
    b"<html": "an HTML page, such as a login or error page. Download it again",
    b"<?xml": "an XML document, such as an object store's error reply. Download it again",
}


def stand_in(start: bytes) -> str | None:
    """What a failed download left in a file's place, told from its first bytes, and the remedy."""
    text = start.lstrip().lower()
    return next((what for prefix, what in _STAND_INS.items() if text.startswith(prefix)), None)


def read_json(path: Path, error: type[ShardloadError] = CheckpointError) -> Any:
    file = File.at(path)
    data = file.read(0, file.size)
    if what := stand_in(data[:64]):
        raise error(f"{path} is {what}.")

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        for key, value in pairs if len(found) < len(pairs) else ():
            if value != found[key]:
                raise error(f"{path} gives {key!r} twice, as {value!r} and {found[key]!r}. Keep one.")
        return found

    try:
        # The standard parser takes byte-order marks, UTF-16, and the Infinity that real configs hold.
        return json.loads(data, object_pairs_hook=without_conflicts)
    except (ValueError, RecursionError) as problem:
        raise error(f"{path} is not valid JSON: {problem}. Mend it, or download it again.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
