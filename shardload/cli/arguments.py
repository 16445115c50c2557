"""The command line's grammar. It imports nothing slow, so that `--help` is instant."""

import argparse
import math
import re
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NoReturn

from shardload.errors import LayoutError, ShardloadError, masked_source, without_secrets
from shardload.exporting.preset_names import NAMES, preset_name, suggestion

_MOST_RANKS = 16384


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Raised and not printed, so that only one rank of many says it.
        raise ShardloadError(f"{without_secrets(message)}. See `{self.prog} --help`.")

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse unknown arguments here: argparse leaves them to the top parser, which knows no command's flags."""
        parsed, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            self._refuse(unknown)
        return parsed, unknown

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse a flag before the command. argparse would take its value for the command, and quote it."""
        if args and args[0].startswith("-") and args[0] not in self._option_string_actions:
            self._refuse(args[:1])
        return super().parse_args(args, namespace)

    def _refuse(self, unknown: list[str]) -> NoReturn:
        """Name the flags, and show no value, since a mistyped flag's may be a secret."""
        flags = [match[0] for word in unknown if (match := re.match(r"--[\w-]*|-\w", word))]
        if not flags:
            self.error(f"{len(unknown)} argument(s) too many")
        meant = [near for flag in flags for near in get_close_matches(flag, self._option_string_actions, 1, 0.75)]
        guess = f" (did you mean {' and '.join(meant)}?)" if meant else ""
        self.error(f"unrecognized arguments: {' '.join(flags)}{guess}")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version  # here, since it doubles the time of `--help`

        print(f"shardload {version('shardload')}")
        parser.exit()


def parser() -> argparse.ArgumentParser:
    top = _ArgumentParser(prog="shardload", description="Give every rank exactly its slice of a quantized checkpoint.")
    top.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, metavar: str = "CKPT") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument(
            "checkpoint", metavar=metavar, help="a folder, a store, a safetensors file, a Hub id or a URL"
        )
        added.add_argument("--config", metavar="PATH", help="a config.json or its folder, as a DCP folder needs")
        added.add_argument("--json", action="store_true", help="print one JSON document instead of tables")
        added.add_argument(
            "--allow",
            action="append",
            default=[],
            metavar="NAME",
            help="lift the refusal that gave this name; repeatable",
        )
        add = added.add_argument_group("remote sources").add_argument
        add("--revision", help="the Hub's branch, tag or commit, or a store's version")
        add("--cache", action="store_true", help="download a Hub model into the local cache, and read it there")
        add("--storage-option", type=_option, action="append", default=[], metavar="KEY=VALUE", help="for obstore")
        return added

    command("inspect", "Summarise a checkpoint's formats, true shapes and sizes.")
    check = command("check", "List every problem with a checkpoint or a snapshot, before a job is queued.")
    check.add_argument("--deep", action="store_true", help="also decode every weight, and compare checksums")
    _add_plan(command("plan", "Show each rank's memory and experts, or find the layouts that fit. No weight is read."))
    _add_diff(command("diff", "Compare two checkpoints by their decoded values, whatever their formats.", "A"))
    _add_load(command("load", "Load each rank's shard. For several ranks: torchrun -m shardload.load CKPT ..."))
    _add_export(
        command("export", "Write another format. For several ranks: torchrun -m shardload.export ...", "SOURCE")
    )
    return top


def _add_plan(plan: argparse.ArgumentParser) -> None:
    _add_layout(plan)
    sizing = plan.add_mutually_exclusive_group()
    sizing.add_argument("--as-model", action="store_true", help="also size from_pretrained's model; it takes seconds")
    sizing.add_argument("--shards-only", action="store_true", help="leave that size out of --json; it is quicker")
    add = plan.add_argument_group(
        "finding a layout", "Any of --tp, --ep, --etp and --pp then stays fixed."
    ).add_argument
    add("--ranks", type=_rank_count, metavar="N", help="list the layouts of N ranks (default: the fewest that fit)")
    add("--memory", type=_bytes, metavar="SIZE", help="the most that a rank's weights may take, such as 80GB")


def _add_diff(diff: argparse.ArgumentParser) -> None:
    add = diff.add_argument
    add("other", metavar="B", help="the checkpoint to compare with A")
    add(
        "--tolerance",
        type=_tolerance,
        default=0.0,
        metavar="X",
        help="the relative error a weight may have, such as 0.05 for 5%% (default: 0)",
    )
    add("--config-b", metavar="PATH", help="as --config, which is for A")
    add("--revision-b", metavar="REVISION", help="as --revision, which is for A")
    add("--rule", type=_rule, action="append", metavar="GLOB=STYLE", help="how an unfamiliar family stacks experts")


def _add_export(export: argparse.ArgumentParser) -> None:
    export.add_argument("destination", metavar="DEST", help="the folder to write")
    add = export.add_mutually_exclusive_group(required=True).add_argument
    add("--format", type=_format, help=f"one of {NAMES}")
    add("--like", metavar="CKPT", help="take the names and each module's encoding from this checkpoint")
    add = export.add_argument
    add("--revision-like", metavar="REVISION", help="as --revision, which is for SOURCE")
    add(
        "--group-size",
        type=_group_size,
        default="auto",
        metavar="N",
        help="for w2a16 to w8a16; -1 for whole rows (default: the largest of 128, 64, 32 and 16 that fits)",
    )
    add("--asymmetric", action="store_true", help="for w2a16 to w8a16: add zero points")
    add(
        "--search-scales",
        action=argparse.BooleanOptionalAction,
        help="choose each group's scale for the least error; slower (default: for w2a16 to w4a16)",
    )
    add(
        "--rounding",
        choices=("dithered", "nearest"),
        default="dithered",
        help="for --like: dithering keeps a tuning that nearest rounding loses (default: dithered)",
    )
    add("--include", action="append", default=[], metavar="GLOB", help="also quantize these modules; repeatable")
    add("--ignore", action="append", default=[], metavar="GLOB", help="leave these modules unquantized; repeatable")
    add("--rule", type=_rule, action="append", metavar="GLOB=STYLE", help="how an unfamiliar family stacks experts")
    add("--max-file-mb", type=_positive, default=5000, metavar="N", help="the size of each file (default: 5000)")
    _add_job(export)


def _add_job(command: argparse.ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="replace what the destination holds")
    command.add_argument("--verbose", action="store_true", help="log the seconds of each rank's phases")
    command.add_argument(
        "--timeout", type=_positive, metavar="SECONDS", help="the wait for a slow rank (default: 1800)"
    )


def _add_load(load: argparse.ArgumentParser) -> None:
    _add_layout(load)
    load.add_argument("--device", help="default: the rank's accelerator, or the CPU")
    load.add_argument("--rank", type=_count, help="without torchrun, which rank's shard to load")
    load.add_argument("--verify", action="store_true", help="check every tensor against an independent decoder")
    load.add_argument("--exchange", choices=("auto", "always", "never"), default="auto", help="read once, then send")
    load.add_argument("--save", metavar="DIR", help="save the shards as a snapshot, which loads fastest")
    _add_job(load)
    add = load.add_argument_group("running the model").add_argument
    add("--generate", metavar="PROMPT", help="build the transformers model and continue this text, greedily")
    add("--perplexity", metavar="FILE", help="build the transformers model and score this UTF-8 text file")
    add("--max-new-tokens", type=_positive, default=32, metavar="N", help="how many to generate (default: 32)")
    add("--max-tokens", type=_positive, metavar="N", help="score only the file's first N tokens")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the checkpoint")


def _add_layout(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("layout").add_argument
    add("--tp", type=_positive, metavar="N", help="ways to cut attention, MLPs and the vocabulary")
    add("--ep", type=_positive, metavar="N", help="sets to divide the routed experts into")
    add("--pp", type=_positive, metavar="N", help="pipeline stages")
    add("--etp", type=_positive, metavar="N", help="ways to cut each routed expert (default: tp/ep if whole, else 1)")
    add("--expert-map", metavar="JSON|FILE", help="each EP rank's expert ids, such as '[[0,2],[1,3]]'")
    add("--align", type=_alignment, default=1, metavar="N|group", help="cut MLP widths on multiples of this")
    add("--vocab-multiple", type=_positive, metavar="N", help="pad the vocabulary to a multiple of this")
    add("--stage-layers", type=_counts, metavar="N,N,...", help="the number of layers in each stage")
    add("--rule", type=_rule, action="append", metavar="GLOB=STYLE", help="a cut rule of your own; repeatable")
    add(
        "--cut-all",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="cut the blocks that have fused weights, such as a fused QKV or a Mamba mixer (default: yes)",
    )
    command.add_argument("--dtype", help="bfloat16, float16 or float32 (default: the model's)")
    command.add_argument("--stack-experts", action="store_true", help="deliver each layer's experts as stacks")
    command.add_argument("--packed", action="store_true", help="keep quantized weights packed")
    command.add_argument(
        "--regrid", action="store_true", help="with --packed, repeat scales where a cut splits a group"
    )


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"invalid int value {text!r}: it must be a whole number of at least {least}")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, 1)


def _rank_count(text: str) -> int:
    if (ranks := _positive(text)) > _MOST_RANKS:
        raise argparse.ArgumentTypeError(f"must be at most {_MOST_RANKS}. Further ranks can be replicas")
    return ranks


def _alignment(text: str) -> int | str:
    return text if text == "group" else _positive(text)


def _format(text: str) -> str:
    if preset_name(text) is None:
        raise LayoutError(
            f"--format must be one of {NAMES}, not {masked_source(text)!r}.{suggestion(text)} For a checkpoint, use "
            "--like."
        )
    return text


def _group_size(text: str) -> int | str:
    if text == "auto":
        return text
    return -1 if text == "-1" else _positive(text)


def _counts(text: str) -> list[int]:
    return [_count(number.strip()) for number in text.split(",")]


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(I?)B?|B)", text.strip().upper())
    nbytes = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))
    if not nbytes:
        raise argparse.ArgumentTypeError(f"must be a size with its unit, such as 80GB or 1.5TiB, not {text!r}")
    return nbytes


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"must be a number of at least 0, such as 0.05, not {text!r}")


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("must be KEY=VALUE")
    return key, value


def _rule(text: str) -> tuple[str, str]:
    pattern, _, style = text.rpartition("=")
    return pattern, style
