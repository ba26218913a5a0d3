"""Runs `shardwright size`: one capture, and then `plan`'s own search on a few clusters."""

import contextlib
import gc
import warnings
from dataclasses import replace

from costmodel import host
from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from costmodel.presets import PRESETS
from planner.capture.example import Captured
from planner.graph.kinds import INPUT
from planner.options import Options, read_options
from planner.plan.words import rate_text
from planner.search.planning import serial_step
from planner.sharding.subdimensions import batch_rows
from shardwright import api
from shardwright.commands.messages import say
from shardwright.commands.request import Request
from shardwright.sizing.answer import SizeAnswer, SizedCluster
from shardwright.sizing.counts import gpu_counts, next_count
from shardwright.sizing.forks import side_by_side
from shardwright.sizing.question import SizeQuestion
from shardwright.sizing.views import outcome_text, too_slow_text

_NO_TOKENS = (
    "--tokens is for a model that looks up token ids in an embedding, and this one doesn't. Leave "
    "it out, for the smallest cluster that fits and its samples a second."
)


def run_size(request: Request, question: SizeQuestion) -> SizeAnswer:
    """Raises an error if no GPU type has a cluster."""
    needed = {"batch", "seq"} if question.tokens else {"batch"}
    if request.model.startswith("hf:") and needed - request.hub_flags.keys():
        warnings.warn(
            "the answer depends on --batch and --seq, and the defaults are tiny. Give your run's.",
            stacklevel=1,
        )
    job = request.load(PRESETS[question.gpus[0]].cluster(1, 1))
    options = read_options(job.search_options())
    say("Capturing the model")
    captured = api.captured_for(job.model, job.job.batch, job.job.loss_fn, options, job.cluster)
    if question.tokens and not _most_tokens(captured):
        raise ShardwrightError(_NO_TOKENS)
    sizers = [_Sizer(captured, options, question, gpu) for gpu in question.gpus]
    found = side_by_side([sizer.run for sizer in sizers])
    failures = tuple(f"{x}: {why}" for x, (_, why) in zip(question.gpus, found, strict=True) if why)
    if len(failures) == len(question.gpus):
        raise ShardwrightError("\n".join(failures))
    return SizeAnswer(question, tuple(each for tried, _ in found for each in tried), failures)


class _Sizer:
    """Searches for the smallest cluster of one GPU type."""

    def __init__(
        self, captured: Captured, options: Options, question: SizeQuestion, gpu: str
    ) -> None:
        self._captured, self._options, self._question, self._gpu = captured, options, question, gpu
        self._samples = batch_rows(captured.graph) or 1
        self._tried: list[SizedCluster] = []
        self._refusal = ""  # of the last search that found no plan

    def run(self) -> tuple[list[SizedCluster], str]:
        """The clusters on which a plan fits, and why none of them will do, or else ""."""
        try:
            return self._tried, self._search(self._gpu)
        except ShardwrightError as refusal:  # of fp8, say, which leaves the other types their rows
            return [], str(refusal)

    def _search(self, gpu: str) -> str:
        captured, options, samples = self._captured, self._options, self._samples
        clusters, needed = _clusters(gpu, samples, options), self._question.needed_tokens_per_s
        first = next(iter(clusters.values()))
        serial = serial_step(captured.to_plan(first, options), first, options)
        most_each = (_most_tokens(captured) or samples) / serial.time_s
        counts = [n for n in clusters if n * _room_bytes(first, options) >= serial.state_bytes]
        speeds: dict[int, float] = {}
        while count := next_count(counts, samples, speeds, needed, most_each):
            speeds[count] = self._speed(clusters[count])
        if found := self._tried:
            is_in_time = any(each.is_in_time for each in found)
            return "" if is_in_time else too_slow_text(found, self._question)
        if speeds:
            return self._refusal
        if not counts:
            return (
                f"the weights, gradients and optimizer state don't fit on {max(clusters):,} GPUs. "
                "Allow more memory or more GPUs."
            )
        return (
            f"even with perfect scaling, that deadline takes {rate_text(needed / most_each)} "
            f"GPUs, and at most {max(counts):,} are tried. Raise --days, or lower --tokens."
        )

    def _speed(self, cluster: Cluster) -> float:
        """Of the plan that the search finds, or 0 if it finds none."""
        say(f"Planning for {cluster.name}")
        gc.collect(0)  # the last search's cycles
        try:
            search = api.search_of(self._captured, cluster, replace(self._options, cluster=cluster))
            sized = SizedCluster.of(search(False, is_brief=True), self._question)
        except ShardwrightError as refusal:
            self._refusal = str(refusal)
            say(f"{cluster.name}: {self._refusal.splitlines()[0]}")
            return 0.0
        if self._question.tokens and not sized.tokens_per_s:
            raise ShardwrightError(_NO_TOKENS)
        self._tried.append(sized)
        say(f"{cluster.name}: {outcome_text(sized)}")
        return sized.speed


def _clusters(gpu: str, samples: int, options: Options) -> dict[int, Cluster]:
    """By count, the clusters that the options' stages, mesh and degrees allow."""
    preset = PRESETS[gpu]
    every = {
        count: preset.cluster(max(count // per_node, 1), min(count, per_node))
        for per_node in preset.node_sizes[::-1]
        for count in gpu_counts(per_node, samples)
    }
    allowed = {}
    for count in sorted(every):
        with contextlib.suppress(ShardwrightError):
            options.stage_counts(every[count])
            allowed[count] = every[count]
    if not allowed:
        raise ShardwrightError(
            f"the fixed stages, mesh or degrees suit none of the counts of {gpu} that size tries. "
            "Change them, or name a cluster with `shardwright plan --cluster`."
        )
    return allowed


def _room_bytes(cluster: Cluster, options: Options) -> int:
    """The most that one GPU and its share of the host can store."""
    uses_host = options.offload is not False or bool(options.pins)
    on_host = host.usable_bytes(cluster.device) * uses_host
    return (options.memory_bytes or cluster.device.usable_bytes) + on_host


def _most_tokens(captured: Captured) -> int:
    """A bound on a step's tokens: the size of the largest input that may hold their ids."""
    inputs = (op.output for op in captured.graph.of_kind(INPUT))
    return max((x.elements for x in inputs if x.rank > 1 and "int" in x.dtype_name), default=0)
