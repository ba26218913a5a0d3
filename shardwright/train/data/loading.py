"""Turns --data and --eval-data into a tokenizer and functions that give an epoch's batches."""

import datetime
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from costmodel.errors import ShardwrightError
from shardwright.commands.model_spec import HubSpec, ModelSpec
from shardwright.hf import jobs, model_files
from shardwright.job import Job
from shardwright.train.data import sources
from shardwright.train.data.chats import ChatEncoder
from shardwright.train.data.samples import SampleBatches, store_samples
from shardwright.train.data.text_data import TextBatches
from shardwright.train.data.text_files import Corpus, scan
from shardwright.train.options import TrainOptions

DEFAULT_SAMPLE_TOKENS = 1024  # --seq, for conversations and completions


@dataclass(frozen=True)
class TokenData:
    tokenizer: Any = None
    train: TextBatches | SampleBatches | None = None
    evaluation: TextBatches | SampleBatches | None = None

    def job_with_example(self, job: Job) -> Job:
        """Packed batches have one more argument, and are priced by their samples' lengths."""
        if isinstance(self.train, SampleBatches) and self.train.is_packed:
            count, size = self.train.count, self.train.samples
            return replace(
                job, batch=dict(self.train.batch(x * count // size for x in range(size)))
            )
        return job


def load_data(
    spec: ModelSpec, options: TrainOptions, scratch: Path, date: datetime.date
) -> tuple[ModelSpec, TokenData]:
    """Reads and checks all of the data. Returns the spec too, with the --seq that suits it."""
    paths = {"data": options.data, "eval_data": options.eval_data}
    if not isinstance(spec, HubSpec):
        for name in filter(paths.get, paths):
            raise ShardwrightError(
                f"--{name.replace('_', '-')} is for hf: models. "
                f"Give the Job a function as its {name} instead."
            )
        return spec, TokenData()
    tokenizer = _tokenizer(spec, options.data or options.eval_data)
    train, evaluation = (_corpus(x, options.out, scratch) if x else None for x in paths.values())
    if train and evaluation:
        _warn_of_overlap(train, evaluation)
    config = spec.config()
    if spec.seq is None and train and not train.is_text:
        spec = replace(spec, seq=min(DEFAULT_SAMPLE_TOKENS, jobs.position_limit(config) or 2**31))
    samples, length = replace(spec, lora=None).load(weights=False).batch["input_ids"].shape
    sizes = samples, length, config.get_text_config().vocab_size

    def batches(corpus: Corpus | None, is_for_evaluation: bool) -> Any:
        if corpus is None:
            return None
        text = TextBatches(corpus, tokenizer, *sizes, is_for_evaluation)
        if corpus.is_text and not options.pack:
            return text
        return store_samples(text, ChatEncoder(tokenizer, date), bool(options.pack), scratch)

    return spec, TokenData(tokenizer, batches(train, False), batches(evaluation, True))


def _corpus(path: Path, out: Path, scratch: Path) -> Corpus:
    return scan(path, (sources.open_source(x, scratch) for x in sources.find_files(path, out)))


def _warn_of_overlap(train: Corpus, evaluation: Corpus) -> None:
    """A folder or a glob easily takes in the held-out file."""
    own, held_out = (
        {piece.file.source.name for piece in each.pieces} for each in (train, evaluation)
    )
    shared = {x.resolve() for x in own} & {x.resolve() for x in held_out}
    if shared and train.name != evaluation.name:
        warnings.warn(
            f"{min(shared)} is in both --data and --eval-data, so the evaluation loss is of text "
            "that was trained on. Name only the training files, with a glob.",
            stacklevel=1,
        )


def _tokenizer(spec: HubSpec, data: Path | None) -> Any:
    tokenizer = model_files.load_tokenizer(spec.name, spec.trust_remote_code)
    if tokenizer is None and data:
        tokenizer = model_files.import_transformers().ByT5Tokenizer(extra_ids=0)
        vocabulary = spec.config().get_text_config().vocab_size
        if model_files.has_weights(spec.name) or vocabulary < len(tokenizer):
            raise ShardwrightError(
                f"hf:{spec.name} has no tokenizer to read {data} with. Add its tokenizer's files."
            )
        warnings.warn(f"hf:{spec.name} has no tokenizer, so each byte is a token.", stacklevel=1)
    return tokenizer
