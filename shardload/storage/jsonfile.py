"""JSON files as people and their editors save them."""

import json
from collections.abc import Callable
from typing import Any

from shardload.errors import CheckpointError, ShardloadError
from shardload.storage.fetching import read_ranges
from shardload.storage.files import File

MAX_JSON_BYTES = 128 << 20
MAX_JSON_VALUES = 4_000_000
MAX_JSON_DEPTH = 64

_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` in its folder",
    b"<!doctype": "an HTML page, such as a login or error page. Download it again",
    b"<html": "an HTML page, such as a login or error page. Download it again",
    b"<?xml": "an XML document, such as an object store's error reply. Download it again",
}


def stand_in(start: bytes) -> str | None:
    """Return what a failed download left in a file's place, told from its first bytes, and the remedy."""
    text = start.lstrip().lower()
    for prefix, what in _STAND_INS.items():
        if text.startswith(prefix):
            return what
    return None


def beyond_limit(path: str, what: str, limit: int) -> CheckpointError:
    return CheckpointError(
        f"{path} has {what}, and the limit is {limit:,}, far above what real models need. It is damaged or "
        "hostile: get it again from a source that you trust."
    )


def json_range(file: File) -> tuple[File, int, int]:
    if file.size > MAX_JSON_BYTES:
        raise beyond_limit(file.path, f"{file.size:,} bytes", MAX_JSON_BYTES)
    return file, 0, file.size


def read_json_text(file: File, check: Callable[[], None] = lambda: None) -> bytes:
    return read_ranges([json_range(file)], check)[0]


def read_json_object(file: File, check: Callable[[], None] = lambda: None) -> dict[str, Any]:
    return parse_json_object(file.path, read_json_text(file, check))


def check_value_count(path: str, data: bytes, limit: int = MAX_JSON_VALUES) -> None:
    """Refuse too many values before parsing, since a parsed value takes many times the memory of its text."""
    if len(data) <= limit:
        return
    count = data.count(b",") + data.count(b"[") + data.count(b"{")
    if count > limit:
        raise beyond_limit(path, f"{count:,} JSON values", limit)


def parse_json(path: str, data: bytes, error: type[ShardloadError] = CheckpointError) -> Any:
    if not data or data.isspace():
        raise error(f"{path} is empty, and so not valid JSON. Write it, or download it again.")
    if what := stand_in(data[:64]):
        raise error(f"{path} is {what}.")
    check_value_count(path, data)

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) == len(pairs):
            return found
        for key, value in pairs:
            if value != found[key]:
                raise error(f"{path} gives {key!r} twice, as {value!r:.80} and {found[key]!r:.80}. Keep one.")
        return found

    try:
        # The standard parser takes byte-order marks, UTF-16, and the Infinity that real configs hold.
        content = json.loads(data, object_pairs_hook=without_conflicts)
        if b"\\" in data or not data.isascii():
            json.dumps(content, ensure_ascii=False).encode()  # half a surrogate pair could not be sent or shown
    except ValueError as problem:
        raise error(
            f"{path} is not valid JSON: {problem}. Fix it, or download it again. JSON has no comments, and no comma "
            "after a last item."
        ) from None
    except RecursionError:
        raise beyond_limit(path, "too many levels of JSON nesting", MAX_JSON_DEPTH) from None
    if _is_too_deep(content):
        raise beyond_limit(path, "too many levels of JSON nesting", MAX_JSON_DEPTH)
    return content


def _is_too_deep(content: Any) -> bool:
    level = [content]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [node.values() if type(node) is dict else node for node in level if type(node) in (dict, list)]
        if not containers:
            return False
        level = [child for children in containers for child in children if type(child) is not str]
    return True


def parse_json_object(path: str, data: bytes) -> dict[str, Any]:
    content = parse_json(path, data)
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content
