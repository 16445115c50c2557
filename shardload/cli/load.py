"""`shardload.load`: load each rank's shard, and report on all of them from the first."""

import time
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import msgspec
import torch

from shardload import devices
from shardload.checkpoint.checkpoint import Checkpoint, has_own_config, version_of
from shardload.cli.display import complain, say, show_json
from shardload.cli.options import access_of, blaming, existing, layout_of, meter_of, options_of
from shardload.cli.reports import RankReport, Verification, peak_memory, show_reports
from shardload.cli.statuses import FOUND_FAULT
from shardload.core.calls import logged
from shardload.core.destinations import resolve_device
from shardload.core.loader import Loader
from shardload.core.progress import Meter
from shardload.errors import LayoutError, Result
from shardload.ranks.background import Background
from shardload.ranks.communicator import Communicator
from shardload.ranks.dtensors import local_tensor
from shardload.ranks.folders import claimed_folders
from shardload.ranks.process import rank_device
from shardload.ranks.wire import GRACE_SECONDS
from shardload.sharding.layout_checks import check_job_size, sharding_spec
from shardload.sharding.load import job_shape, load_position, open_for_shards
from shardload.sharding.provenance import OneModel
from shardload.sharding.shard import Report, Shard, origin_of
from shardload.sharding.snapshot import save_among
from shardload.storage.directories import LocalDirectory
from shardload.storage.files import local_paths
from shardload.storage.ownership import refuse_model_in
from shardload.storage.publishing import AtomicWrite
from shardload.verify.oracle import Oracle, count_differences

_POLL_SECONDS = 0.1


def run(args: Namespace) -> int:
    with logged("shardload load", args.checkpoint) as call, call.together(args.group, args.timeout) as comm:
        with warnings.catch_warnings(record=True) as caught:
            job = _Job(args, comm)
            own, results = job.run()
        own.warnings = [str(warning.message) for warning in caught]
        reports = comm.gather(own, RankReport)
        call.outcome = f"read {own.bytes_read:,} bytes"
    different = any(report.is_wrong for report in reports)
    if comm.rank == 0:
        for message in dict.fromkeys(message for report in reports for message in report.warnings):
            complain("warning", message)
        if args.json:
            summary = {"source": job.opened.source, "world_size": job.layout.world_size}
            verified = not different if args.verify else None
            show_json({**summary, "verified": verified, **results, "ranks": msgspec.to_builtins(reports)})
        else:
            show_reports(job.opened.source, job.layout, reports)
            _show_results(args, results, different)
    return FOUND_FAULT if different else 0


class _Job:
    """Runs one rank's part of the command."""

    def __init__(self, args: Namespace, comm: Communicator) -> None:
        self._args, self._comm = args, comm
        self._runs_model = args.generate is not None or args.perplexity is not None
        self._progress = not args.json
        with blaming("--device"):
            self._device = resolve_device(rank_device(args.device))
        started = time.perf_counter()
        self.layout, self._options = layout_of(args), options_of(args)
        self.opened = open_for_shards(comm, args.checkpoint, access_of(args))
        self._checkpoint = self.opened if isinstance(self.opened, Checkpoint) else None
        self._rank = self._own_rank()
        self._check_options()
        version = version_of(self._checkpoint) if self._checkpoint else None
        self._oracle = Oracle(self.opened.source, version) if args.verify else None
        if self._oracle and not self._oracle.has_decoder:
            raise LayoutError(f"--verify has no independent decoder for {self._oracle.method!r} weights. Leave it out.")
        self._seconds_to_open = time.perf_counter() - started

    def run(self) -> tuple[RankReport, dict[str, Any]]:
        if not self._runs_model or self._checkpoint is None:
            return self._load_shard(), {}
        # transformers takes seconds to import.
        from shardload.cli.inference import Inference
        from shardload.models.keywords import Keywords, ModelOptions
        from shardload.training.pretrained import load_model

        args, checkpoint = self._args, self._checkpoint
        inference = Inference(args, checkpoint, self._comm)
        own = self._load_shard() if args.verify or args.save else None
        progress = self._progress and not own
        loader = Loader(self._comm, checkpoint.files, args.exchange, progress=progress, job=job_shape(self.layout))
        model_options = ModelOptions(trust_remote_code=args.trust_remote_code)
        options = Keywords(model_options, self._options.dtype, self._device)
        model, report, experts, _ = load_model(loader, checkpoint, self.layout, self._start(), options, args.packed)
        own = own or self._describe(report, experts, map(local_tensor, model.parameters()))
        return own, self._watched(partial(inference.run, model))

    def _watched(self, run_model: Callable[[], Result]) -> Result:
        """A model's collectives would wait for a vanished rank, and no signal ends that. So it runs on a thread."""
        if self._comm.channel is None:
            return run_model()
        thread = Background("model", devices.on_this_stream(self._device, run_model))
        thread.start()
        while thread.running:
            self._comm.check()
            thread.wait(_POLL_SECONDS)
        try:
            return thread.result()
        except RuntimeError:
            self._comm.channel.check(patience=GRACE_SECONDS)  # the backend does not say which rank was lost
            raise

    def _start(self) -> float:
        """Return when a load would have started, had it opened the checkpoint just now."""
        return time.perf_counter() - self._seconds_to_open

    def _load_shard(self) -> RankReport:
        args, comm = self._args, self._comm
        shard = load_position(
            comm,
            self.opened,
            self.layout,
            self.layout.position(self._rank),
            self._options,
            self._start(),
            self._device,
            exchange=args.exchange,
            progress=self._progress,
        )
        own = self._describe(shard.report, shard.experts, shard.tensors.values())
        if self._oracle and self._checkpoint is not None:
            # Each rank checks against its own node's copy, so those must be equal to the last byte.
            OneModel(comm).add(origin_of(shard).provenance)
            own.verify = _verify(self._oracle, self._checkpoint, shard, comm, meter_of(args, comm))
        if args.save is not None and not any(comm.gather(own.is_wrong, bool)):
            save_among(comm, shard, args.save, args.overwrite)
        return own

    def _check_options(self) -> None:
        """Refuse options that cannot work, before the load, which may be long."""
        args, checkpoint = self._args, self._checkpoint
        existing("--perplexity", args.perplexity)
        if checkpoint is None and (args.verify or self._runs_model):
            raise LayoutError(
                "A snapshot holds only shards. Verify it with `shardload check --deep`, and run its source."
            )
        if args.verify and checkpoint is not None:
            is_local = isinstance(checkpoint.directory, LocalDirectory) or version_of(checkpoint)
            if not is_local or not all(file.visible and not file.is_remote for file in checkpoint.files.values()):
                raise LayoutError("--verify reads whole files again, so every rank needs them all in a local folder.")
            if not has_own_config(checkpoint):
                raise LayoutError("--verify reads safetensors files by their own config.json. Export them first.")
            if args.stack_experts:
                raise LayoutError("--verify goes by the stored names. Leave out --stack-experts.")
        if args.save is not None:
            atomic_write = AtomicWrite(args.save, args.overwrite, local_paths(self.opened.files.values()))
            with claimed_folders(self._comm, atomic_write, may_be_local=True):
                refuse_model_in(atomic_write.destination)

    def _describe(
        self, report: Report, experts: Mapping[str, tuple[int, ...]], tensors: Iterable[torch.Tensor]
    ) -> RankReport:
        weights = self._checkpoint.weights.values() if self._checkpoint else ()
        stored = [weight for weight in weights if weight.shape_source == "stored"]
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
            shapes_read=sum(weight.authority in (self._comm.rank, None) for weight in stored),
            kernel=report.kernel,
            replicated=report.replicated,
        )

    def _own_rank(self) -> int:
        layout, ranks = self.layout, self._comm.size
        if self._args.rank is not None:
            if ranks > 1 or self._runs_model:
                raise LayoutError("--rank loads one shard, without torchrun and without running it. Leave it out.")
            return int(self._args.rank)
        if ranks % layout.world_size and self._checkpoint is not None:
            sharding_spec(self._checkpoint, layout)  # a layout that can never work is the thing to fix first
        try:
            check_job_size(self._checkpoint, layout, ranks)
        except LayoutError as error:
            raise LayoutError(f"{error} Or load one rank's shard with --rank.") from None
        return self._comm.rank


def _verify(oracle: Oracle, checkpoint: Checkpoint, shard: Shard, comm: Communicator, meter: Meter) -> Verification:
    decoders, differences = Counter[str](), {}
    weights = {name: checkpoint.weights[name] for name in shard.regions}
    with meter.counting(sum(weight.stored_bytes for weight in weights.values()), "Verifying") as advance:
        for name, weight in weights.items():
            comm.check()
            tensor = shard.decode(name)
            whole, decoder = oracle.decode(name, weight.shape, tensor.dtype)
            decoders[decoder] += 1
            if whole.shape != weight.shape:
                differences[name] = whole.numel()
            elif count := count_differences(tensor, whole, shard.regions[name]):
                differences[name] = count
            advance(weight.stored_bytes)
    return Verification(dict(decoders), differences)


def _show_results(args: Namespace, results: dict[str, Any], different: bool) -> None:
    if args.save is not None and not different:
        say(f"Saved the shards in {args.save}")
    if "perplexity" in results:
        say(f"Perplexity of {args.perplexity}: {results['perplexity']:.4f} over {results['scored_tokens']} tokens")
    if "generated" in results:
        for line in f"Generated: {args.generate}{results['generated']}".splitlines():
            say(line)
