"""Fine-tunes a chat model with the command on two ranks: its losses, answers, speed and memory."""

import argparse
import copy
import datetime
import functools
import gzip
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import shardwright
from executor.comm import ranks
from executor.launch import process_group
from executor.launch.launcher import launch
from shardwright.cli import main as command
from shardwright.commands.model_spec import HubSpec
from shardwright.hf import model_files
from shardwright.train.batches import Batches
from shardwright.train.data.loading import TokenData, load_data
from shardwright.train.options import TrainOptions

CHATS = Path(__file__).parent.parent / "examples/pirate.jsonl"
PLANS = {"fsdp": "--mode fsdp", "tensor": "--mode tensor", "stages": "--stages 2"}
BATCH, SEQ, PACKED_BATCH, PACKED_SEQ, LR = 4, 64, 2, 128, 1e-4
MOST_GAP, LEAST_SPEEDUP = 1e-4, 1.5
README_FLAGS = "--lora 8 --pack --batch 4 --seq 128 --lr 1e-3"
HELD_OUT = "What is the capital of Iceland?"


def train(model: str, out: Path, flags: str) -> list[float]:
    """The command's losses. Call it on every rank."""
    process_group.start()
    os.environ["TORCHELASTIC_RUN_ID"] = "benchmark"  # so that it takes these ranks
    out.mkdir(exist_ok=True)
    (out / "cluster.toml").touch()  # so that the run spends no time on a second search
    line = ["train", f"hf:{model}", "--data", str(CHATS), "--out", str(out), *flags.split()]
    assert command(line) == 0
    ranks.on_first(lambda: shutil.rmtree(out / "checkpoints"))
    return [json.loads(x)["loss"] for x in (out / "metrics.jsonl").read_text().splitlines()]


def data_of(model: str, path: Path, batch: int, seq: int, pack: bool, folder: Path) -> TokenData:
    options = TrainOptions(folder / "run", data=path, pack=pack)
    return load_data(HubSpec(model, batch, seq), options, folder, datetime.date.today())[1]


def plain_losses(net: Any, data: TokenData, steps: int) -> list[float]:
    """A plain loop over one conversation at a time. Only their order is the command's."""
    tokenizer, prompts = data.tokenizer, {}
    for messages in (json.loads(line)["messages"] for line in CHATS.read_text().splitlines()):
        ids = tokenizer.apply_chat_template(messages).input_ids
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
        prompts[tuple(ids)] = len(prompt), ids.index(tokenizer.eos_token_id, len(prompt)) + 1
    trained = [x for x in net.parameters() if x.requires_grad]
    matrices, vectors = ([x for x in trained if x.dim() == dim] for dim in (2, 1))
    groups: Any = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, LR)
    losses = []
    assert data.train
    for batch in itertools.islice(Batches(data.train, seed=0), steps):
        terms, lengths = [], list(batch.lengths)
        for row in batch["input_ids"].tolist():
            while lengths and tuple(row[: lengths[0]]) in prompts and lengths[0] <= len(row):
                ids, row = row[: lengths[0]], row[lengths.pop(0) :]
                start, stop = prompts[tuple(ids)]
                logits = net(torch.tensor([ids])).logits[0, start - 1 : stop - 1]
                terms.append(-logits.log_softmax(-1)[range(stop - start), ids[start:stop]])
                row = row if "position_ids" in batch else []
        optimizer.zero_grad()
        (loss := torch.cat(terms).mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def load(model: str, adapter: Path | None) -> Any:
    auto_class = model_files.import_transformers().AutoModelForCausalLM
    net = auto_class.from_pretrained(model, dtype=torch.float32)
    peft = model_files.import_extra("peft")
    return peft.PeftModel.from_pretrained(net, adapter, is_trainable=True) if adapter else net


def show(text: str) -> None:
    if ranks.rank() == 0:
        print(text, flush=True)


def losses(asked: argparse.Namespace, folder: Path) -> bool:
    model, start, is_met = asked.model, folder / "start", True
    train(model, start, "--lora 8 --lr 0 --steps 1 --batch 2 --seq 64 --mode data")
    for lora, pack in itertools.product((True, False), repeat=2):
        batch, seq = (PACKED_BATCH, PACKED_SEQ) if pack else (BATCH, SEQ)
        data = data_of(model, CHATS, batch, seq, pack, folder)
        build = functools.partial(load, model, start / "model" if lora else None)
        expected = ranks.from_first(lambda: plain_losses(build(), data, asked.steps))  # noqa: B023
        kind = "--lora 8 " * lora + "--pack " * pack
        for name in asked.plan or PLANS:
            flags = f"{kind}{PLANS[name]} --batch {batch} --seq {seq} --steps {asked.steps}"
            found = train(model, out := folder / f"{name}-{lora}-{pack}", flags)
            ranks.on_first(functools.partial(shutil.rmtree, out / "model"))
            gap = max(abs(x - y) for x, y in zip(found, expected, strict=True))
            show(f"{kind}{name}: {found[0]:.4f} to {found[-1]:.4f}, largest gap {gap:.1e}")
            is_met &= gap <= MOST_GAP
    return is_met


def style(asked: argparse.Namespace, folder: Path) -> bool:
    """The README's command, and the answers before and after it."""
    line = ["train", f"hf:{asked.model}", "--data", str(CHATS), "--out", str(folder / "run")]
    assert command([*line, *README_FLAGS.split()]) == 0
    tokenizer = model_files.load_tokenizer(asked.model, False)
    messages = [{"role": "user", "content": HELD_OUT}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    for adapter in (None, folder / "run/model"):
        ids = load(asked.model, adapter).generate(**prompt, max_new_tokens=24, do_sample=False)
        answer = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :])
        print(f"{'after' if adapter else 'before'}: {answer}")
    return bool(answer.startswith("Arr") and answer.endswith(f"matey!{tokenizer.eos_token}"))


def speed(asked: argparse.Namespace, folder: Path) -> bool:
    """Packed and padded steps in turns, on conversations of 20 to 500 tokens."""
    process_group.start()
    path, draw = folder / f"long-{ranks.rank()}.jsonl", random.Random(0)
    tokenizer = model_files.load_tokenizer(asked.model, False)

    def messages(words: int) -> list[dict[str, str]]:
        turns = {"system": "Hi", "user": "Go", "assistant": " a" * words}
        return [{"role": role, "content": content} for role, content in turns.items()]

    fixed = len(tokenizer.apply_chat_template(messages(0)).input_ids)
    records = ({"messages": messages(draw.randint(20, 500) - fixed)} for _ in range(200))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    net, sides = load(asked.model, None).train(), []
    net.config.use_cache = False
    for pack in (False, True):
        data = data_of(asked.model, path, BATCH, 512, pack, folder)
        assert data.train
        example = dict(max(data.train(), key=lambda batch: batch["labels"].numel()))
        model = shardwright.parallelize(copy.deepcopy(net), example, mode="fsdp", outputs=False)
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
        sides.append((model, optimizer, Batches(data.train, seed=0), set[torch.Size]()))
    totals = torch.zeros(2, 3, dtype=torch.float64)
    for _, side in itertools.product(range(asked.steps), range(2)):
        model, optimizer, batches, known = sides[side]
        batch = next(batches)
        for _ in range(1 if batch["labels"].shape in known else 2):  # a new shape isn't timed
            start_s, cpu_s = time.perf_counter(), time.process_time()
            model.forward_backward(batch)
            optimizer.step()
            optimizer.zero_grad()
        known.add(batch["labels"].shape)
        times_s = time.perf_counter() - start_s, time.process_time() - cpu_s
        totals[side] += torch.tensor([sum(batch.lengths), *times_s])
    padded, packed = rates = totals[:, :1] / totals[:, 1:]
    for name, total, rate in zip(("padded", "packed"), totals, rates, strict=True):
        show(f"{name}: {total[0]:.0f} tokens, {rate[0]:.0f} a second, {rate[1]:.0f} a CPU second")
    by_clock, by_cpu = (packed / padded).tolist()
    show(f"--pack is {by_clock:.2f} times as fast, and {by_cpu:.2f} by rank 0's CPU time")
    return bool(by_clock >= LEAST_SPEEDUP)


def peak_mib(model: str, path: Path) -> int:
    """Of a process that reads the file, and then an epoch of it."""
    data = data_of(model, path, BATCH, 2048, True, path.parent)
    assert data.train and all(data.train())
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def memory(asked: argparse.Namespace, folder: Path) -> bool:
    chats = [json.loads(line)["messages"] for line in CHATS.read_text().splitlines()]
    peaks_mib = []
    for count in (1_000, 10_000):
        with gzip.open(path := folder / f"{count}.jsonl.gz", "wt") as file:
            for question, answer in itertools.islice(itertools.cycle(chats), count):
                longer = answer | {"content": answer["content"] * 100}
                print(json.dumps({"messages": [question, longer]}), file=file)
        peaks_mib.append(launch(functools.partial(peak_mib, asked.model, path), 1))
        print(f"{count:,} conversations: {peaks_mib[-1]} MiB")
    return peaks_mib[1] <= 1.02 * peaks_mib[0]


def main(arguments: Sequence[str] | None = None) -> int:
    parts = {part.__name__: part for part in (losses, style, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4, help="of each run or side")
    parser.add_argument("--plan", action="append", choices=PLANS, help="for losses. Default: all")
    asked = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(parts[asked.part], asked, Path(folder))
        return 0 if (launch(work, 2) if asked.part in ("losses", "speed") else work()) else 1


if __name__ == "__main__":
    from benchmarks import fine_tuning  # ranks can't import functions from __main__

    sys.exit(fine_tuning.main())
