"""`shardload diff`: whether two checkpoints hold the same values, and where they do not."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint, version_of
from shardload.cli.differences import Difference, measure
from shardload.cli.display import pattern_of, say, show_json, show_table
from shardload.cli.options import access_of, existing, meter_of, rules_of
from shardload.cli.statuses import FOUND_FAULT
from shardload.collector import collector_paused
from shardload.errors import CheckpointError, LayoutError, listing
from shardload.families.names import Kind
from shardload.models.merging import open_merged
from shardload.models.translation import translate
from shardload.ranks.communicator import Communicator
from shardload.sharding.match import Translation
from shardload.sharding.pairing import ComparedPair, pair_up
from shardload.storage.directories import Access

_MOST_SHOWN = 10


class _WeightResult(NamedTuple):
    pair: ComparedPair
    difference: Difference

    @property
    def name(self) -> str:
        return self.pair[0].name

    @property
    def layer(self) -> str:
        role = self.pair[0].stored.role
        if role.layer is None:
            return "none"
        return f"mtp {role.layer}" if role.mtp else str(role.layer)

    @property
    def kind(self) -> str:
        kind = self.pair[0].stored.role.kind
        return "other" if kind is Kind.UNKNOWN else kind.name.lower().replace("_", " ")


def run(args: Namespace) -> int:
    access, rules = access_of(args), rules_of(args)
    a = _open("A", args.checkpoint, access)
    b = _open("B", args.other, access._replace(revision=args.revision_b, config=existing("--config-b", args.config_b)))
    try:
        with collector_paused():
            pairing = pair_up(a, b, rules, _translation(a, b, rules))
    except LayoutError as error:
        raise LayoutError(f"{error} In `shardload diff`, that is --rule '*.experts=STYLE'.") from None
    pairs, shapes = [], {}
    for in_a, in_b in pairing.pairs:
        if in_a.values.shape == in_b.values.shape:
            pairs.append((in_a, in_b))
        else:
            shapes[in_a.name] = in_a.values.shape, in_b.values.shape
    results = list(map(_WeightResult, pairs, measure(pairs, meter_of(args, Communicator()))))
    results.sort(key=lambda result: -result.difference.error)
    beyond = sum(result.difference.error > args.tolerance for result in results)
    layers = _summaries(results, args.tolerance, "layer", lambda result: result.layer)
    non_finite = {result.name: result.difference.shared_non_finite for result in results}
    versions = {"version_a": version_of(a), "version_b": version_of(b)}
    document = {
        "a": a.source,
        "b": b.source,
        **{key: version for key, version in versions.items() if version},
        "tolerance": args.tolerance,
        "agree": not (beyond or shapes or pairing.only_in_a or pairing.only_in_b),
        "compared": len(results),
        "beyond_tolerance": beyond,
        "only_in_a": pairing.only_in_a,
        "only_in_b": pairing.only_in_b,
        "shapes": shapes,
        "left_out": pairing.left_out,
        "shared_non_finite": {name: count for name, count in non_finite.items() if count},
        "kinds": _summaries(results, args.tolerance, "kind", lambda result: result.kind),
        "layers": sorted(layers, key=lambda summary: (len(summary["layer"]), summary["layer"])),
        "weights": {result.name: _described(result) for result in results if result.difference.error},
    }
    if args.json:
        show_json(document)
    else:
        _show(document)
    return 0 if document["agree"] else FOUND_FAULT


def _translation(a: Checkpoint, b: Checkpoint, rules: Mapping[str, str] | None) -> Translation:
    """Checkpoints that one model cannot both load are compared by their own names."""
    try:
        return translate(a, b, rules)
    except CheckpointError:
        return Translation()


def _open(side: str, source: str, access: Access) -> Checkpoint:
    try:
        return open_merged(Communicator(), source, access)
    except CheckpointError as error:
        raise CheckpointError(f"In {side}: {error}") from None


def _described(result: _WeightResult) -> dict[str, Any]:
    difference = result.difference
    return {
        "name_in_b": result.pair[1].name,
        "formats": [side.stored.format for side in result.pair],
        "error": _finite(difference.error),
        "largest_difference": _finite(difference.largest),
        "non_finite": difference.non_finite,
    }


def _summaries(
    results: Sequence[_WeightResult], tolerance: float, title: str, key: Callable[[_WeightResult], str]
) -> list[dict[str, Any]]:
    """`results` have the worst first, and so do the summaries."""
    groups: dict[str, list[_WeightResult]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    summaries = []
    for name, members in groups.items():
        whole = Difference()
        for member in members:
            whole.add(member.difference)
        summaries.append(
            {
                title: name,
                "weights": len(members),
                "beyond_tolerance": sum(member.difference.error > tolerance for member in members),
                "error": _finite(whole.error),
                "worst_error": _finite(members[0].difference.error),
            }
        )
    return summaries


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


def _show(found: dict[str, Any]) -> None:
    for side in "ab":
        version = found.get(f"version_{side}")
        say(f"{side.upper()} is {found[side]}" + (f", at version {version}" if version else ""))
    if found["weights"]:
        _show_summaries("part of the model", "kind", found["kinds"], found["tolerance"])
        _show_summaries("layer", "layer", found["layers"], found["tolerance"])
        _show_worst(found["weights"])
    lists = {
        "Only in A": found["only_in_a"],
        "Only in B": found["only_in_b"],
        "Of different shapes": [f"{name} {in_a} and {in_b}" for name, (in_a, in_b) in found["shapes"].items()],
        "NaN or infinite in the same places of both": found["shared_non_finite"],
        "Left out, since only one has scales for activations": found["left_out"],
    }
    for title, names in lists.items():
        if names:
            say(f"{title} ({len(names)}): {_condensed(list(names))}.")
    verdict = "They agree" if found["agree"] else "They differ"
    within = f"within {found['tolerance']:g}" if found["tolerance"] else "equal"
    close = found["compared"] - found["beyond_tolerance"]
    say(f"{verdict}: {close} of the {found['compared']} weights compared are {within}.")


def _show_summaries(title: str, key: str, summaries: list[dict[str, Any]], tolerance: float) -> None:
    beyond = ">above the tolerance" if tolerance else ">weights that differ"
    rows = [
        {
            title: summary[key],
            ">weights": summary["weights"],
            beyond: summary["beyond_tolerance"],
            ">relative error": _number(summary["error"]),
            ">worst weight's error": _number(summary["worst_error"]),
        }
        for summary in summaries
        if summary["worst_error"] != 0
    ]
    show_table(rows)


def _show_worst(weights: dict[str, dict[str, Any]]) -> None:
    rows = []
    for name, weight in list(weights.items())[:_MOST_SHOWN]:
        error = f"{weight['non_finite']} NaN or infinite" if weight["non_finite"] else _number(weight["error"])
        rows.append(
            {
                f"worst of {len(weights)} weights that differ": name,
                ">relative error": error,
                ">largest difference": _number(weight["largest_difference"]),
                "formats in A and B": " and ".join(dict.fromkeys(weight["formats"])),
            }
        )
    show_table(rows)


def _condensed(names: list[str]) -> str:
    """Name a few weights in full, and many by their patterns."""
    if len(names) <= _MOST_SHOWN:
        return listing(names, _MOST_SHOWN)
    counts = Counter(map(pattern_of, names))
    own = {pattern_of(name): name for name in names}
    return listing((own[pattern] if count == 1 else f"{count} of {pattern}" for pattern, count in counts.items()))


def _number(number: float | None) -> str:
    return "infinite" if number is None else f"{number:.3g}"
