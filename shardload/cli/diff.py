"""`shardload diff`: whether two checkpoints hold the same values, and where they do not."""

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.cli.differences import Difference, measure
from shardload.cli.display import console, pattern_of, say, show_json, show_table
from shardload.cli.options import access_of, existing, rules_of
from shardload.cli.pairing import ComparedPair, pair_up
from shardload.core.memory import collector_paused
from shardload.core.progress import Meter
from shardload.errors import CheckpointError, listing
from shardload.families.names import Kind
from shardload.models.merging import open_merged
from shardload.ranks.communicator import Communicator
from shardload.storage.directories import Access

DIFFERENT = 1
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
        return "none" if role.layer is None else f"mtp {role.layer}" if role.mtp else str(role.layer)

    @property
    def kind(self) -> str:
        kind = self.pair[0].stored.role.kind
        return "other" if kind is Kind.UNKNOWN else kind.name.lower().replace("_", " ")


def run(args: Namespace) -> int:
    access, rules = access_of(args), rules_of(args)
    a = _open("A", args.checkpoint, access)
    b = _open("B", args.other, access._replace(revision=args.revision_b, config=existing("--config-b", args.config_b)))
    with collector_paused():
        pairing = pair_up(a, b, rules)
    pairs = [(x, y) for x, y in pairing.pairs if x.values.shape == y.values.shape]
    shapes = {x.name: (x.values.shape, y.values.shape) for x, y in pairing.pairs if x.values.shape != y.values.shape}
    draws, total = not args.json and console(stderr=True).is_terminal, sum(math.prod(x.values.shape) for x, _ in pairs)
    with Meter(Communicator(), draws, draws).counting(total, "Comparing", in_bytes=False) as advance:
        results = sorted(map(_WeightResult, pairs, measure(pairs, advance)), key=lambda each: -each.difference.error)
    beyond = sum(each.difference.error > args.tolerance for each in results)
    layers = _summaries(results, args.tolerance, "layer", lambda each: each.layer)
    document = {
        "a": a.source,
        "b": b.source,
        "tolerance": args.tolerance,
        "agree": not (beyond or shapes or pairing.only_in_a or pairing.only_in_b),
        "compared": len(results),
        "beyond_tolerance": beyond,
        "only_in_a": pairing.only_in_a,
        "only_in_b": pairing.only_in_b,
        "shapes": shapes,
        "left_out": pairing.left_out,
        "shared_non_finite": {x.name: count for x in results if (count := x.difference.shared_non_finite)},
        "kinds": _summaries(results, args.tolerance, "kind", lambda each: each.kind),
        "layers": sorted(layers, key=lambda each: (len(each["layer"]), each["layer"])),
        "weights": {each.name: _described(each) for each in results if each.difference.error},
    }
    (show_json if args.json else _show)(document)
    return 0 if document["agree"] else DIFFERENT


def _open(side: str, source: str, access: Access) -> Checkpoint:
    try:
        return open_merged(Communicator(), source, access)
    except CheckpointError as error:
        raise CheckpointError(f"In {side}: {error}") from None


def _described(result: _WeightResult) -> dict[str, Any]:
    difference = result.difference
    return {
        "name_in_b": result.pair[1].name,
        "formats": [each.stored.format for each in result.pair],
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
        for each in members:
            whole.add(each.difference)
        counts = {"weights": len(members), "beyond_tolerance": sum(x.difference.error > tolerance for x in members)}
        errors = {"error": _finite(whole.error), "worst_error": _finite(members[0].difference.error)}
        summaries.append({title: name, **counts, **errors})
    return summaries


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


def _show(found: dict[str, Any]) -> None:
    say(f"A is {found['a']}")
    say(f"B is {found['b']}")
    if found["weights"]:
        for title in ("kind", "layer"):
            show_table(
                (title, ">weights", ">beyond the tolerance", ">relative error", ">worst weight's"),
                (
                    (x[title], x["weights"], x["beyond_tolerance"], _number(x["error"]), _number(x["worst_error"]))
                    for x in found[f"{title}s"]
                    if x["worst_error"] != 0
                ),
            )
        show_table(
            (f"worst of {len(found['weights'])} that differ", ">relative error", ">largest difference", "formats"),
            (
                (
                    name,
                    f"{each['non_finite']} NaN or infinite" if each["non_finite"] else _number(each["error"]),
                    _number(each["largest_difference"]),
                    " and ".join(dict.fromkeys(each["formats"])),
                )
                for name, each in list(found["weights"].items())[:_MOST_SHOWN]
            ),
        )
    lists = {
        "Only in A": found["only_in_a"],
        "Only in B": found["only_in_b"],
        "Of different shapes": [f"{name} {x} and {y}" for name, (x, y) in found["shapes"].items()],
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


def _condensed(names: list[str]) -> str:
    """Name a few weights in full, and many by their patterns."""
    if len(names) <= _MOST_SHOWN:
        return listing(names, _MOST_SHOWN)
    counts = Counter(map(pattern_of, names))
    own = {pattern_of(name): name for name in names}
    return listing((own[each] if count == 1 else f"{count} of {each}" for each, count in counts.items()))


def _number(number: float | None) -> str:
    return "infinite" if number is None else f"{number:.3g}"
