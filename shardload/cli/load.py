"""`shardload.load`: load each rank's shard, and report on all of them from the first."""

import time
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import torch

from shardload.cli.display import complain, say, show_json
from shardload.cli.options import dtype_of, layout_of
from shardload.cli.progress import shared_progress
from shardload.cli.reports import RankReport, Verdict, peak_memory, show_reports
from shardload.errors import LayoutError
from shardload.loading.checkpoint import Checkpoint, open_among
from shardload.loading.report import Report
from shardload.loading.shard import Shard, load_plan
from shardload.planning.plan import plan_shard, suggest_layouts
from shardload.ranks.dtensors import local_tensor
from shardload.ranks.peers import Peers, together
from shardload.ranks.process import default_device
from shardload.verify.oracle import Oracle, count_differences

DIFFERENT = 1


def run(args: Namespace) -> int:
    with together(args.group) as peers:
        with warnings.catch_warnings(record=True) as caught:
            job = _Job(args, peers)
            own, results = job.run()
        own.warnings = [str(warning.message) for warning in caught]
        reports = peers.gather(own, RankReport)
    different = any(report.verify and report.verify.differences for report in reports)
    if peers.rank == 0:
        for message in dict.fromkeys(message for report in reports for message in report.warnings):
            complain("warning", message)
        if args.json:
            summary = {"source": job.checkpoint.source, "world_size": job.layout.world_size}
            verified = not different if args.verify else None
            show_json({**summary, "verified": verified, **results, "ranks": msgspec.to_builtins(reports)})
        else:
            show_reports(job.checkpoint, job.layout, reports)
            _show_results(args, results)
    return DIFFERENT if different else 0


class _Job:
    """One rank's part of the command."""

    def __init__(self, args: Namespace, peers: Peers) -> None:
        self._args, self._peers = args, peers
        self._runs_model = args.generate is not None or args.perplexity is not None
        self._progress = None if args.json else shared_progress
        self._device = default_device() if args.device in (None, default_device().type) else args.device
        started = time.perf_counter()
        self.layout, self._dtype = layout_of(args), dtype_of(args)
        self.checkpoint = open_among(peers, args.checkpoint)
        self._rank = self._own_rank()
        self._seconds_to_open = time.perf_counter() - started

    def run(self) -> tuple[RankReport, dict[str, Any]]:
        if not self._runs_model:
            return self._load_shard(), {}
        # transformers takes seconds to import.
        from shardload.cli.inference import Inference
        from shardload.integrations.pretrained import load_model

        args = self._args
        inference = Inference(args, self.checkpoint)
        verified = self._load_shard() if args.verify else None
        options = (self._dtype, self._device, args.trust_remote_code, None if verified else self._progress)
        model, report, experts = load_model(self._peers, self.checkpoint, self.layout, self._start(), *options)
        own = verified or self._describe(report, experts, map(local_tensor, model.parameters()))
        return own, inference.run(model)

    def _start(self) -> float:
        return time.perf_counter() - self._seconds_to_open

    def _load_shard(self) -> RankReport:
        checkpoint, layout, started = self.checkpoint, self.layout, self._start()
        plan = plan_shard(checkpoint, layout, self._rank, dtype=self._dtype)
        shard = load_plan(checkpoint, layout, plan, self._peers, started, self._device, progress=self._progress)
        own = self._describe(shard.report, shard.experts, shard.tensors.values())
        own.verify = _verify(checkpoint, shard, self._peers) if self._args.verify else None
        return own

    def _describe(
        self, report: Report, experts: Mapping[str, tuple[int, ...]], tensors: Iterable[torch.Tensor]
    ) -> RankReport:
        stored = [weight for weight in self.checkpoint.weights.values() if weight.shape_source == "stored"]
        sizes = [tensor.nbytes for tensor in tensors]
        return RankReport(
            rank=self._rank,
            position=self.layout.position(self._rank)._asdict(),
            experts=dict(experts),
            tensors=len(sizes),
            bytes_read=report.bytes_read,
            bytes_resident=sum(sizes),
            seconds=report.seconds,
            peak_memory=peak_memory(),
            shapes_vouched=sum(weight.authority in (self._peers.rank, None) for weight in stored),
            kernel=report.kernel,
            replicated=report.replicated,
        )

    def _own_rank(self) -> int:
        layout, ranks = self.layout, self._peers.size
        if self._args.rank is not None:
            if ranks > 1 or self._runs_model:
                raise LayoutError("--rank loads one shard, without torchrun and without running it. Leave it out.")
            return int(self._args.rank)
        if ranks % layout.world_size:
            plan_shard(self.checkpoint, layout, 0)  # a layout that can never work is the thing to mend first
            others = suggest_layouts(self.checkpoint, layout, ranks) or "Or load one rank's shard with --rank."
            raise LayoutError(
                f"{layout} needs {layout.world_size} ranks or a multiple, but this job has {ranks}. "
                f"Run `torchrun --nproc-per-node {layout.world_size} -m shardload.load ...`. {others}"
            )
        return self._peers.rank


def _verify(checkpoint: Checkpoint, shard: Shard, peers: Peers) -> Verdict:
    oracle, decoders, differences = Oracle(checkpoint.source), Counter[str](), {}
    for name, tensor in shard.tensors.items():
        peers.check()
        whole, decoder = oracle.decode(name, checkpoint.weights[name].shape, tensor.dtype)
        decoders[decoder] += 1
        same_shape = whole.shape == checkpoint.weights[name].shape
        if count := count_differences(tensor, whole, shard.regions[name]) if same_shape else whole.numel():
            differences[name] = count
    return Verdict(dict(decoders), differences)


def _show_results(args: Namespace, results: dict[str, Any]) -> None:
    if "perplexity" in results:
        say(f"Perplexity of {args.perplexity}: {results['perplexity']:.4f} over {results['scored_tokens']} tokens")
    if "generated" in results:
        for line in f"Generated: {args.generate}{results['generated']}".splitlines():
            say(line)
