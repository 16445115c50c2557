"""The command line's grammar. It imports nothing slow, so that `--help` is instant."""

import argparse
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NoReturn, get_args

from shardload.allow import REFUSALS
from shardload.choices import DTYPE_SPELLINGS, ExchangeName, Rounding
from shardload.cli import values
from shardload.errors import ShardloadError, without_secrets
from shardload.exporting.preset_names import NAMES

# What other tools call our commands and flags.
_MEANT = {
    "convert": "export",
    "quantize": "export",
    "merge": "export",
    "compare": "diff",
    "info": "inspect",
    "verify": "check",
    "help": "--help",
    "version": "--version",
    "--tensor-parallel-size": "--tp",
    "--expert-parallel-size": "--ep",
    "--pipeline-parallel-size": "--pp",
    "--quantization": "--format",
    "--force": "--overwrite",
}
_FLAG = re.compile(r"(--[\w-]+|-[A-Za-z][\w-]*)(=.*|\S*)", re.DOTALL)


class _ArgumentParser(argparse.ArgumentParser):
    """It shows no argument that it cannot place, since the value of a mistyped flag may be a secret."""

    commands: Sequence[str] = ()

    def error(self, message: str) -> NoReturn:
        # Raised and not printed, so that only one rank of many says it.
        raise ShardloadError(f"{without_secrets(message)}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown words first. argparse would speak of what they leave missing, or leave them to the top."""
        if self.commands:
            self._check_flags(args[:1])
            self._check_command(args[:1])
        elif "--help" not in args and "-h" not in args:
            self._check_flags(args)
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"{len(unknown)} argument(s) too many")
        return parsed, unknown

    def _check_flags(self, words: Sequence[str]) -> None:
        known = self._option_string_actions
        unknown, guesses = [], []
        for word in takewhile(lambda word: word != "--", words):
            match = _FLAG.fullmatch(word)
            if not match or (flag := match[1]) in known:
                continue
            unknown.append(flag if flag.startswith("--") else flag[:2])  # a short flag's value follows at once
            if guess := values.nearest(f"--{flag.lstrip('-')}", known, _MEANT, cutoff=0.75):
                guesses.append(guess)
        if unknown:
            question = f" (did you mean {' and '.join(guesses)}?)" if guesses else ""
            self.error(f"unrecognized arguments: {' '.join(unknown)}{question}")

    def _check_command(self, first_words: Sequence[str]) -> None:
        if not first_words:
            self.error(f"give one of the commands {', '.join(self.commands)}")
        word, known = first_words[0], [*self.commands, *self._option_string_actions]
        if word not in known:
            raise values.wrong_name("The command", word, self.commands, values.nearest(word, known, _MEANT))


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version  # here, since it doubles the time of `--help`

        print(f"shardload {version('shardload')}")
        parser.exit()


def parser() -> argparse.ArgumentParser:
    top = _ArgumentParser(prog="shardload", description="Inspect, check, compare, load and convert model checkpoints.")
    top.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, metavar: str = "CKPT") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _add_common(added, metavar)
        return added

    command("inspect", "Summarise a checkpoint's formats, true shapes and sizes.")
    check = command("check", "List every problem with a checkpoint or a snapshot, before a job is queued.")
    check.add_argument("--deep", action="store_true", help="also decode every weight, and compare checksums")
    _add_plan(command("plan", "Show each rank's memory and experts, or find the layouts that fit. No weight is read."))
    _add_diff(command("diff", "Compare two checkpoints by their decoded values, whatever their formats.", "A"))
    _add_load(command("load", "Load each rank's shard. For several ranks: torchrun -m shardload.load CKPT ..."))
    _add_export(command("export", "Quantize or convert. For several ranks: torchrun -m shardload.export ...", "SOURCE"))
    top.commands = list(commands.choices)
    return top


def _add_common(command: argparse.ArgumentParser, metavar: str) -> None:
    add = command.add_argument
    add("checkpoint", metavar=metavar, help="a folder, a store, a safetensors file, a Hub id or a URL")
    add(
        "--config",
        metavar="PATH",
        help="a config.json, its folder or a Hub id, for a source that has none, such as Megatron's",
    )
    add("--json", action="store_true", help="print one JSON document, and no tables or progress")
    add(
        "--allow",
        type=values.one_of("--allow", list(REFUSALS)),
        action="append",
        default=[],
        metavar="NAME",
        help="lift the refusal that gave this name; repeatable",
    )
    add = command.add_argument_group("remote sources").add_argument
    add("--revision", help="the Hub's branch, tag or commit, or a store's version")
    add("--cache", action="store_true", help="download a Hub model into the local cache, and read it there")
    add(
        "--storage-option",
        type=values.key_and_value,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a bucket's setting for obstore, such as region=us-east-1; repeatable",
    )


def _add_plan(plan: argparse.ArgumentParser) -> None:
    _add_layout(plan)
    sizing = plan.add_mutually_exclusive_group()
    sizing.add_argument("--as-model", action="store_true", help="also size from_pretrained's model; it takes seconds")
    sizing.add_argument("--shards-only", action="store_true", help="leave that size out of --json; it is quicker")
    finding = plan.add_argument_group("finding a layout", "Any of --tp, --ep, --etp and --pp then stays fixed.")
    add = finding.add_argument
    add(
        "--ranks",
        type=values.rank_count,
        metavar="N",
        help="list the layouts of N ranks (default: the fewest that fit)",
    )
    add("--memory", type=values.byte_size, metavar="SIZE", help="the most that a rank's weights may take, such as 80GB")


def _add_diff(diff: argparse.ArgumentParser) -> None:
    add = diff.add_argument
    add("other", metavar="B", help="the checkpoint to compare with A")
    add(
        "--tolerance",
        type=values.tolerance,
        default=0.0,
        metavar="X",
        help="the relative error a weight may have, such as 0.05 for 5%% (default: 0)",
    )
    add("--config-b", metavar="PATH", help="as --config, which is for A")
    add("--revision-b", metavar="REVISION", help="as --revision, which is for A")
    _add_rule(add, "how an unfamiliar family stacks experts")


def _add_export(export: argparse.ArgumentParser) -> None:
    export.add_argument("destination", metavar="DEST", help="the folder to write")
    add = export.add_mutually_exclusive_group(required=True).add_argument
    add("--format", type=values.preset, help=f"one of {NAMES}")
    add("--like", metavar="CKPT", help="take the names and each module's encoding from this checkpoint")
    add = export.add_argument
    add("--revision-like", metavar="REVISION", help="as --revision, which is for SOURCE")
    add(
        "--group-size",
        type=values.group_size,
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
    _add_choice(
        export, "--rounding", get_args(Rounding), "for --like: dithering keeps a fine-tune that nearest rounding loses"
    )
    add("--include", action="append", default=[], metavar="GLOB", help="also quantize these modules; repeatable")
    add("--ignore", action="append", default=[], metavar="GLOB", help="leave these modules unquantized; repeatable")
    _add_rule(add, "how an unfamiliar family stacks experts")
    add("--max-file-mb", type=values.positive, default=5000, metavar="N", help="the size of each file (default: 5000)")
    _add_job(export)


def _add_job(command: argparse.ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="replace what the destination holds")
    command.add_argument("--verbose", action="store_true", help="log the seconds of each rank's phases")
    command.add_argument(
        "--timeout", type=values.positive, metavar="SECONDS", help="the wait for a slow rank (default: 1800)"
    )


def _add_load(load: argparse.ArgumentParser) -> None:
    _add_layout(load)
    load.add_argument("--device", type=values.device, help="default: the rank's accelerator, or the CPU")
    load.add_argument("--rank", type=values.count, help="without torchrun, which rank's shard to load")
    load.add_argument("--verify", action="store_true", help="check every tensor against an independent decoder")
    _add_choice(load, "--exchange", get_args(ExchangeName), "one rank reads what several need, and sends it to them")
    load.add_argument("--save", metavar="DIR", help="save the shards as a snapshot, which loads fastest")
    _add_job(load)
    add = load.add_argument_group("running the model").add_argument
    add("--generate", metavar="PROMPT", help="build the transformers model and continue this text, greedily")
    add("--perplexity", metavar="FILE", help="build the transformers model and score this UTF-8 text file")
    add("--max-new-tokens", type=values.positive, default=32, metavar="N", help="how many to generate (default: 32)")
    add("--max-tokens", type=values.positive, metavar="N", help="score only the file's first N tokens")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the checkpoint")


def _add_layout(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("layout").add_argument
    add("--tp", type=values.positive, metavar="N", help="ways to cut attention, MLPs and the vocabulary")
    add("--ep", type=values.positive, metavar="N", help="sets to divide the routed experts into")
    add("--pp", type=values.positive, metavar="N", help="pipeline stages")
    add(
        "--etp",
        type=values.positive,
        metavar="N",
        help="ways to cut each routed expert (default: tp/ep if whole, else 1)",
    )
    add("--expert-map", metavar="JSON|FILE", help="each EP rank's expert ids, such as '[[0,2],[1,3]]'")
    add("--align", type=values.alignment, default=1, metavar="N|group", help="cut MLP widths on multiples of this")
    add("--vocab-multiple", type=values.positive, metavar="N", help="pad the vocabulary to a multiple of this")
    add("--stage-layers", type=values.counts, metavar="N,N,...", help="the number of layers in each stage")
    _add_rule(add, "a cut rule of your own")
    add(
        "--cut-all",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="cut the blocks that have fused weights, such as a fused QKV or a Mamba mixer (default: yes)",
    )
    command.add_argument("--dtype", type=values.dtype, help=f"{', '.join(DTYPE_SPELLINGS)} (default: the model's)")
    command.add_argument("--stack-experts", action="store_true", help="deliver each layer's experts as stacks")
    command.add_argument("--packed", action="store_true", help="keep quantized weights packed")
    command.add_argument(
        "--regrid", action="store_true", help="with --packed, repeat scales where a cut splits a group"
    )


def _add_rule(add: Callable[..., object], meaning: str) -> None:
    add("--rule", type=values.rule, action="append", metavar="GLOB=STYLE", help=f"{meaning}; repeatable")


def _add_choice(command: argparse.ArgumentParser, flag: str, names: Sequence[str], meaning: str) -> None:
    """The first name is the default."""
    command.add_argument(
        flag,
        type=values.one_of(flag, names),
        default=names[0],
        metavar="|".join(names),
        help=f"{meaning} (default: {names[0]})",
    )
