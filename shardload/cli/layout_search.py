"""`shardload plan --ranks --memory`: the layouts that fit, or else what would."""

import dataclasses
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint, resolve_dtype
from shardload.cli.display import say, say_replicated, show_json, show_table, size
from shardload.cli.options import SIZES, layout_of, options_of, sizes_of
from shardload.errors import LayoutError
from shardload.sharding.layout import Layout
from shardload.sharding.plan import LoadOptions
from shardload.sharding.sizing import Sizer
from shardload.sharding.spec import ShardingSpec
from shardload.storage.header import dtype_name

NONE_FITS = 1
_MOST_SHOWN = 12
_RANK_COUNTS = (*range(1, 64), *range(64, 256, 8), *range(256, 1024, 64), 1024, 2048, 4096)


class _Fit(NamedTuple):
    layout: Layout
    largest: int
    most_read: int
    total_read: int

    @property
    def flags(self) -> str:
        defaults = {"etp": Layout(tp=self.layout.tp, ep=self.layout.ep).etp}
        sizes = ((axis, getattr(self.layout, axis)) for axis in SIZES)
        return " ".join(f"--{axis} {size}" for axis, size in sizes if size != defaults.get(axis, 1)) or "--tp 1"

    def described(self) -> dict[str, Any]:
        sizes = {axis: getattr(self.layout, axis) for axis in SIZES}
        totals = {"bytes_resident": self.largest, "bytes_read": self.most_read, "total_bytes_read": self.total_read}
        return {**sizes, "flags": self.flags, **totals}


class _LayoutSearch:
    """`like` has every setting but the sizes. `fixed` has the sizes that the user gave."""

    def __init__(
        self, checkpoint: Checkpoint, like: Layout, fixed: Mapping[str, int], options: LoadOptions, memory: float
    ) -> None:
        self._like, self._fixed, self._memory = like, fixed, memory
        self._has_experts = bool(checkpoint.expert_counts)
        try:
            spec = ShardingSpec(checkpoint, dataclasses.replace(like, tp=2))  # only a cut settles an MTP layer's heads
        except LayoutError:
            spec = ShardingSpec(checkpoint, like)
        self.sizer = Sizer(spec, options)
        (self.whole,) = self.sizer.held(like, range(1))
        self.refusals: dict[Layout, LayoutError] = {}

    def fits(self, ranks: int) -> list[_Fit]:
        """Return the layouts that fit, with the least memory first, and among equals the least reading."""
        found = []
        for layout in self.fitting(ranks):
            reads = list(self.sizer.read(layout, range(ranks)))
            found.append(_Fit(layout, max(self.sizer.held(layout, range(ranks))), max(reads), sum(reads)))
        return sorted(found, key=lambda fit: (fit.largest, fit.most_read, fit.total_read, fit.layout.pp))

    def fitting(self, ranks: int) -> Iterator[Layout]:
        if self.whole > ranks * self._memory:
            return
        for layout in self.layouts(ranks):
            try:
                # The first rank of each stage rules most layouts out.
                tried = range(0, ranks, ranks // layout.pp), range(ranks)
                if all(nbytes <= self._memory for sample in tried for nbytes in self.sizer.held(layout, sample)):
                    yield layout
            except LayoutError as error:
                self.refusals[layout] = error

    def fewest_ranks(self) -> int | None:
        return next((ranks for ranks in _RANK_COUNTS if next(self.fitting(ranks), None)), None)

    def layouts(self, ranks: int) -> Iterator[Layout]:
        """Yield those that share the experts among all ranks of a stage, and cut them only within a `tp` group."""
        for pp in _divisors(ranks):
            stage = ranks // pp
            for tp, ep in product(_divisors(stage), _divisors(stage) if self._has_experts else [1]):
                etp = self._fixed.get("etp", stage // ep if tp % (stage // ep) == 0 else None)
                sizes: dict[str, Any] = {"tp": tp, "ep": ep, "pp": pp, "etp": etp}
                if etp and self._fixed.items() <= sizes.items() and math.lcm(tp, ep * etp) == stage:
                    yield dataclasses.replace(self._like, **sizes)


def run(args: Namespace, checkpoint: Checkpoint) -> int:
    fixed = sizes_of(args)
    like, options = layout_of(Namespace(**vars(args) | dict.fromkeys(SIZES))), options_of(args)
    memory, dtype = args.memory or math.inf, dtype_name(resolve_dtype(checkpoint, options.dtype))
    search = _LayoutSearch(checkpoint, like, fixed, options, memory)
    if args.ranks and not next(search.layouts(args.ranks), None):
        given = " ".join(f"--{axis} {size}" for axis, size in fixed.items())
        raise LayoutError(f"No layout of --ranks {args.ranks} has {given}. Leave out one of these.")
    ranks = args.ranks or search.fewest_ranks()
    fits = search.fits(ranks) if ranks else []
    refusals = [search.refusals.get(layout) for layout in search.layouts(ranks or 1)]
    needed = None if fits or not args.ranks else search.fewest_ranks()
    ways_out = [] if fits or not ranks else _other_options(checkpoint, like, fixed, options, memory, ranks)
    replicated = search.sizer.replicated()
    if args.json:
        asked = {"source": checkpoint.source, "dtype": dtype, "ranks": ranks, "memory": args.memory}
        advice = {"ranks_needed": needed, "fits_with": ways_out, "replicated": replicated}
        show_json({**asked, "layouts": [fit.described() for fit in fits], **advice})
        return 0 if fits else NONE_FITS

    within = f" within {size(args.memory)} a rank" if args.memory else ""
    say(f"{checkpoint.source} is {size(search.whole)} {'packed, with the rest ' if options.packed else ''}as {dtype}.")
    if fits:
        say(f"Layouts of {ranks} rank(s){within}, the smallest first. These are the weights alone.")
        _show(fits)
    elif ranks is None:
        say(f"No layout of up to {_RANK_COUNTS[-1]} ranks fits{within}.")
    else:
        say(f"No layout of {ranks} rank(s) " + (f"suits it. {refusals[0]}" if all(refusals) else f"fits{within}."))
        if needed:
            best = search.fits(needed)[0]
            say(f"{needed} rank(s) would do: under {best.flags}, the largest holds {size(best.largest)}.")
        else:
            say(f"Nor does any of up to {_RANK_COUNTS[-1]} ranks.")
        if ways_out:
            say(f"{ranks} rank(s) would do with {', or with '.join(ways_out)}.")
    say_replicated(replicated)
    return 0 if fits else NONE_FITS


def _other_options(
    checkpoint: Checkpoint, like: Layout, fixed: Mapping[str, int], options: LoadOptions, memory: float, ranks: int
) -> list[str]:
    """Return the flags with which these ranks would do."""
    others = {}
    if not like.cut_all:
        others["--cut-all"] = dataclasses.replace(like, cut_all=True), options
    if not options.regrid and any(weight.encoding.quantized for weight in checkpoint.weights.values()):
        others["--regrid" if options.packed else "--packed"] = (
            like,
            options._replace(packed=True, regrid=options.packed),
        )
    return [
        flag
        for flag, (layout, changed) in others.items()
        if next(_LayoutSearch(checkpoint, layout, fixed, changed, memory).fitting(ranks), None)
    ]


def _show(fits: list[_Fit]) -> None:
    show_table(
        ("layout", ">largest rank holds", ">a rank reads at most", ">all ranks read"),
        ((fit.flags, size(fit.largest), size(fit.most_read), size(fit.total_read)) for fit in fits[:_MOST_SHOWN]),
    )
    if len(fits) > _MOST_SHOWN:
        say(f"{len(fits) - _MOST_SHOWN} more fit, and --json lists them all.")


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
