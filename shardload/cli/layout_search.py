"""`shardload plan --ranks --memory`: the layouts that fit, or else what would."""

import dataclasses
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from shardload.checkpoint.checkpoint import Checkpoint, resolve_dtype
from shardload.cli.display import delivery, say, say_replicated, show_json, show_table, size
from shardload.cli.options import SIZES, layout_of, options_of, sizes_of
from shardload.cli.statuses import FOUND_FAULT
from shardload.errors import LayoutError
from shardload.sharding.layout import Layout
from shardload.sharding.plan import LoadOptions
from shardload.sharding.sizing import Sizer
from shardload.sharding.spec import ShardingSpec
from shardload.storage.header import dtype_name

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
        self._checkpoint, self._options = checkpoint, options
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

    def other_flags(self, ranks: int) -> list[str]:
        """Return the flags with which these ranks would do."""
        like, options, others = self._like, self._options, {}
        if not like.cut_all:
            others["--cut-all"] = dataclasses.replace(like, cut_all=True), options
        is_quantized = any(weight.encoding.quantized for weight in self._checkpoint.weights.values())
        if is_quantized and not options.packed:
            others["--packed"] = like, options._replace(packed=True)
        elif is_quantized and not options.regrid:
            others["--regrid"] = like, options._replace(regrid=True)
        flags = []
        for flag, (other_like, other_options) in others.items():
            search = _LayoutSearch(self._checkpoint, other_like, self._fixed, other_options, self._memory)
            if next(search.fitting(ranks), None):
                flags.append(flag)
        return flags

    def layouts(self, ranks: int) -> Iterator[Layout]:
        """Yield those that share the experts among all ranks of a stage, and cut them only within a `tp` group."""
        for pp in _divisors(ranks):
            stage = ranks // pp
            for tp, ep in product(_divisors(stage), _divisors(stage) if self._has_experts else [1]):
                ranks_an_expert = stage // ep
                etp = self._fixed.get("etp", None if tp % ranks_an_expert else ranks_an_expert)
                sizes: dict[str, Any] = {"tp": tp, "ep": ep, "pp": pp, "etp": etp}
                if etp and self._fixed.items() <= sizes.items() and math.lcm(tp, ep * etp) == stage:
                    yield dataclasses.replace(self._like, **sizes)


def run(args: Namespace, checkpoint: Checkpoint) -> int:
    fixed = sizes_of(args)
    without_sizes = Namespace(**vars(args) | dict.fromkeys(SIZES))
    like, options = layout_of(without_sizes), options_of(args)
    memory = args.memory or math.inf
    dtype = dtype_name(resolve_dtype(checkpoint, options.dtype))
    search = _LayoutSearch(checkpoint, like, fixed, options, memory)
    if args.ranks and not next(search.layouts(args.ranks), None):
        given = " ".join(f"--{axis} {size}" for axis, size in fixed.items())
        raise LayoutError(f"No layout of --ranks {args.ranks} has {given}. Leave out one of these.")
    ranks = args.ranks or search.fewest_ranks()
    fits = search.fits(ranks) if ranks else []
    needed = None if fits or not args.ranks else search.fewest_ranks()
    ways_out = [] if fits or not ranks else search.other_flags(ranks)
    replicated = search.sizer.replicated()
    if args.json:
        asked = {"source": checkpoint.source, "dtype": dtype, "ranks": ranks, "memory": args.memory}
        advice = {"ranks_needed": needed, "fits_with": ways_out, "replicated": replicated}
        show_json({**asked, "layouts": [fit.described() for fit in fits], **advice})
        return 0 if fits else FOUND_FAULT

    within = f" within {size(args.memory)} a rank" if args.memory else ""
    say(f"{checkpoint.source} is {size(search.whole)} {delivery(dtype, options.packed)}.")
    if fits:
        say(f"Layouts of {ranks} rank(s){within}, the smallest first. These are the weights alone.")
        _show(fits)
    elif ranks is None:
        say(f"No layout of up to {_RANK_COUNTS[-1]} ranks fits{within}.")
    else:
        refusals = [search.refusals.get(layout) for layout in search.layouts(ranks)]
        reason = f"suits it. {refusals[0]}" if all(refusals) else f"fits{within}."
        say(f"No layout of {ranks} rank(s) {reason}")
        if needed:
            best = search.fits(needed)[0]
            say(f"{needed} rank(s) would do: under {best.flags}, the largest holds {size(best.largest)}.")
        else:
            say(f"Nor does any of up to {_RANK_COUNTS[-1]} ranks.")
        if ways_out:
            say(f"{ranks} rank(s) would do with {', or with '.join(ways_out)}.")
    say_replicated(replicated)
    return 0 if fits else FOUND_FAULT


def _show(fits: list[_Fit]) -> None:
    rows = [
        {
            "layout": fit.flags,
            ">most held by a rank": size(fit.largest),
            ">most read by a rank": size(fit.most_read),
            ">read by all ranks": size(fit.total_read),
        }
        for fit in fits[:_MOST_SHOWN]
    ]
    show_table(rows)
    if len(fits) > _MOST_SHOWN:
        say(f"{len(fits) - _MOST_SHOWN} more fit, and --json lists them all.")


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
