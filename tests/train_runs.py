"""Runs the command on the pool's ranks, as under torchrun, and reads what it leaves."""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path

import pytest
import torch

from shardwright.cli import main
from shardwright.commands import messages


def command_on(ranks, tmp_path, monkeypatch):
    """A function that gives a command's status, which all ranks share, and what rank 0 said."""
    monkeypatch.chdir(tmp_path)

    def work(line, fault, patches):
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            patch.chdir(tmp_path)
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(messages, "warned", set())
            patch.setenv("TORCHELASTIC_RUN_ID", "test")
            patch.setenv("FAULT", fault)
            for target, value in patches:
                patch.setattr(target, value)
            with torch.serialization.safe_globals([argparse.Namespace]):
                pass  # leaving it withdraws what an earlier Job vouched for, as a new process does
            return main(line.format(rank=torch.distributed.get_rank()).split()), err.getvalue()

    def on_ranks(line, size=2, fault="", patches=()):
        statuses, said = zip(*ranks(size).run(work, line, fault, patches), strict=True)
        assert len(set(statuses)) == 1, said
        return statuses[0], said[0]

    return on_ranks


def succeeds(result):
    assert result[0] == 0, result[1]
    return result[1]


def metrics(folder, key):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line.get(key, 0) for line in lines]
