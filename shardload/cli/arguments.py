"""The command line's grammar. It imports nothing slow, so that `--help` is instant."""

import argparse
from typing import NoReturn

from shardload.errors import ShardloadError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Raised and not printed, so that only one rank of many says it.
        raise ShardloadError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="shardload", description="Give every rank exactly its slice of a quantized checkpoint.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.add_argument("checkpoint", metavar="CKPT", help="a checkpoint's folder, or a safetensors file")
        added.add_argument("--json", action="store_true", help="print one JSON document instead of tables")
        return added

    command("inspect", "Summarise a checkpoint's formats, true shapes and sizes.")
    _add_layout(command("plan", "Show each rank's memory and experts, without reading a weight."))
    load = command("load", "Load each rank's shard. For several ranks: torchrun -m shardload.load CKPT ...")
    _add_layout(load)
    load.add_argument("--device", help="default: the rank's accelerator, or the CPU")
    load.add_argument("--rank", type=int, help="without torchrun, which rank's shard to load")
    load.add_argument("--verify", action="store_true", help="check every tensor against an independent decoder")
    add = load.add_argument_group("running the model").add_argument
    add("--generate", metavar="PROMPT", help="build the transformers model and continue this text, greedily")
    add("--perplexity", metavar="FILE", help="build the transformers model and score this UTF-8 text file")
    add("--max-new-tokens", type=_positive, default=32, metavar="N", help="how many to generate (default: 32)")
    add("--max-tokens", type=_positive, metavar="N", help="score only the file's first N tokens")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the checkpoint")
    return top


def _add_layout(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("layout").add_argument
    add("--tp", type=int, default=1, metavar="N", help="ways to cut attention, MLPs and the vocabulary")
    add("--ep", type=int, default=1, metavar="N", help="sets to divide the routed experts into")
    add("--pp", type=int, default=1, metavar="N", help="pipeline stages")
    add(
        "--etp",
        type=int,
        metavar="N",
        help="ways to cut each routed expert (default: tp/ep if whole, else 1)",
    )
    add("--expert-map", metavar="JSON|FILE", help="each EP rank's expert ids, such as '[[0,2],[1,3]]'")
    add(
        "--align",
        type=_number_or_word,
        default=1,
        metavar="N|group",
        help="cut MLP widths on multiples of this",
    )
    add("--vocab-multiple", type=int, metavar="N", help="pad the vocabulary to a multiple of this")
    add("--stage-layers", type=_counts, metavar="N,N,...", help="the number of layers in each stage")
    add("--rule", type=_rule, action="append", metavar="GLOB=STYLE", help="a cut rule of your own; repeatable")
    command.add_argument("--dtype", help="bfloat16, float16 or float32 (default: the model's)")


def _number_or_word(text: str) -> int | str:
    """`Layout` judges the value, and words the refusal."""
    return int(text) if text.isdecimal() else text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _counts(text: str) -> list[int | str]:
    return [_number_or_word(each.strip()) for each in text.split(",")]


def _rule(text: str) -> tuple[str, str]:
    pattern, _, style = text.rpartition("=")
    return pattern, style
