"""`train` on ranks that are already running, as under torchrun: resuming, stopping and export."""

import contextlib
import io
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.optim import lr_scheduler

import shardwright
from executor.node_check import check_hardware
from shardwright import messages, run_folder
from shardwright.cli import main

JOB = """
import os, signal
import torch, torch.distributed as dist, shardwright
from torch import nn

torch.manual_seed(1)
X, Y = torch.randn(40, 8), torch.randn(40, 4)

def model():
    torch.manual_seed(2)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.0), nn.Linear(16, 4))

def data():
    for number, batch in enumerate(zip(X[:32].split(8), Y[:32].split(8)), start=1):
        if os.environ.get("FAULT") == f"term {number}" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        yield batch if os.environ.get("FAULT") != f"nan {number}" else (batch[0] / 0, batch[1])

job = shardwright.Job(
    model,
    (X[:8], Y[:8]),
    data,
    loss_fn=nn.functional.mse_loss,
    eval_data=lambda: zip(X[28:].split(8), Y[28:].split(8)),
)
"""
SHUFFLED = """
rows = torch.utils.data.TensorDataset(X, Y)
job = shardwright.Job(
    model, job.batch, lambda: torch.utils.data.DataLoader(rows, 16, True), loss_fn=job.loss_fn
)
"""
OPAQUE = """
import dataclasses, pathlib

def optimizer(parameters, **state):
    made = torch.optim.SGD([{"params": parameters, "schedule": lambda step: 1}], lr=0.1)
    made.state[parameters[0]].update(state)
    return made

with_function = dataclasses.replace(job, optimizer=optimizer)
job = dataclasses.replace(job, optimizer=lambda held: optimizer(held, log=pathlib.Path()))
"""


@pytest.fixture
def run(ranks, tmp_path, monkeypatch):
    """The command's status, which all ranks must share, and what rank 0 said."""
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.chdir(tmp_path)

    def work(line, fault):
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            patch.chdir(tmp_path)
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(messages, "warned", set())
            patch.setenv("TORCHELASTIC_RUN_ID", "test")
            patch.setenv("FAULT", fault)
            return main(line.format(rank=torch.distributed.get_rank()).split()), err.getvalue()

    def on_ranks(line, size=2, fault=""):
        statuses, said = zip(*ranks(size).run(work, line, fault), strict=True)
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


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").iterdir())


def test_a_run_that_is_stopped_goes_on_under_another_plan_as_a_plain_loop_does(run):
    line = "train job.py --steps 6 --lr 0.05 --warmup 2 --decay cosine --clip 0.5 --eval-every 2"
    status, said = run(f"{line} --out run --mode data", fault="term 3")
    assert status == 143 and "Stopped after step 3" in said and saved_steps("run") == [3]
    assert not Path("run/model.safetensors").exists()
    said = succeeds(run(f"{line} --out run --mode fsdp+tensor", size=4))
    assert "Resuming after step 3" in said and "the plan differs" in said

    job = runpy.run_path("job.py")["job"]
    model, expected = job.model(), {"loss": [], "lr": [], "grad_norm": [], "eval_loss": []}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    phases = [
        lr_scheduler.LinearLR(optimizer, 0.5, total_iters=1),
        lr_scheduler.CosineAnnealingLR(optimizer, 4),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [2])
    held_out = [torch.cat(part) for part in zip(*job.eval_data(), strict=True)]
    for step, (x, y) in enumerate([*job.data(), *job.data()][:6], start=1):
        optimizer.zero_grad()
        (loss := job.loss_fn(model(x), y)).backward()
        expected["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        expected["loss"].append(loss.item())
        expected["lr"].append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
        evaluated = job.loss_fn(model(held_out[0]), held_out[1]).item()
        expected["eval_loss"].append(0 if step % 2 else evaluated)
    for key, values in expected.items():
        assert metrics("run", key) == pytest.approx(values, rel=1e-5), key
    rates = [8 / time_s for time_s in metrics("run", "step_time_s")]
    assert metrics("run", "rows_per_s") == pytest.approx(rates)
    assert min(metrics("run", "peak_memory_bytes")) > 2**26  # a process with torch
    assert main(["export", "run", "-o", "new/weights"]) == 0
    torch.testing.assert_close(load_file("new/weights/model.safetensors"), dict(model.state_dict()))
    assert main(["export", "run", "-o", "new/weights"]) == 2


def test_a_run_that_crashed_resumes_bit_for_bit_with_dropout_and_shuffling(run):
    Path("job.py").write_text(JOB.replace("Dropout(0.0)", "Dropout(0.5)") + SHUFFLED)
    line = "train job.py --steps 7 --lr 0.05 --mode fsdp --checkpoint-every 2 --out"
    succeeds(run(f"{line} straight"))
    assert saved_steps("straight") == [6, 7]
    succeeds(run(f"{line} run".replace("7", "5")))
    # As if killed in the save of step 5, with a later line half written.
    Path("run/checkpoints/step-00000005/shardwright-checkpoint.json").unlink()
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 6, "lo')

    said = succeeds(run(f"{line} run"))

    assert "Resuming after step 4" in said and "Planning" not in said and " was " not in said
    assert metrics("run", "loss") == metrics("straight", "loss") and saved_steps("run") == [6, 7]
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("run", "straight"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


LINE = "train job.py --mode data --checkpoint-every 1 --out run"


def test_a_change_on_resuming_is_refused_or_else_applied_and_named(run):
    succeeds(run(f"{LINE} --steps 2 --lr 0.05"))
    before = Path("run/plan.json").read_bytes()
    for change, source, message in [
        ("--steps 3 --seed 1", JOB, "--seed was 0, and is now 1"),
        ("--steps 3 --optimizer sgd", JOB, "optimizer was adamw, and is now sgd"),
        ("--steps 1", JOB, "has taken 2 steps"),
        ("--steps 3", JOB.replace("16", "12"), "'0.weight' is [16, 8], and the model's is [12, 8]"),
        ("--steps 3{rank}", JOB, "differ in their steps: 30 on rank 0, and 31 on rank 1"),
        ("--steps 3 --devices 4", JOB, "asks for 4 devices, and the job has 2 ranks"),
        ("--steps 3 --max-restarts 1", JOB, "Give it to torchrun"),
    ]:
        Path("job.py").write_text(source)
        status, said = run(f"{LINE} {change}")
        assert status == 2 and message in said
    with run_folder.locked_metrics(Path("run")):
        assert "another run is using run" in run(f"{LINE} --steps 3")[1]
    assert Path("run/plan.json").read_bytes() == before and saved_steps("run") == [1, 2]

    Path("job.py").write_text(JOB.replace("Tanh", "SiLU").replace("X[:32]", "X[8:]"))
    said = succeeds(run(f"{LINE} --steps 3 --lr 0.01 --clip 1"))
    assert "lr was 0.05, and is now 0.01" in said and "--clip was not set, and is now 1" in said
    assert "'1' was Tanh(), and is now SiLU()" in said and "batch 2 isn't what it was" in said
    assert metrics("run", "lr") == [0.05, 0.05, 0.01]


def test_numbers_that_are_not_finite_and_damaged_files_cost_no_good_checkpoint(run):
    status, said = run(f"{LINE} --steps 9", fault="nan 3")
    assert status == 1 and "the loss is nan at step 3" in said and saved_steps("run") == [1, 2]
    status, said = run(f"{LINE} --steps 9 --lr 1e300")
    assert status == 1 and "isn't finite after step 3" in said and saved_steps("run") == [1, 2]

    newest = Path("run/checkpoints/step-00000002")
    os.truncate(next(newest.glob("*/__1_0.distcp")), 100)
    status, said = run(f"{LINE} --steps 9")
    assert status == 2 and "has 100 bytes" in said and f"step-00000001, remove {newest}" in said
    shutil.rmtree(newest)
    assert "Resuming after step 1" in succeeds(run(f"{LINE} --steps 3"))
    assert len(metrics("run", "loss")) == 3


def test_an_optimizer_whose_state_is_no_plain_data_still_trains_to_the_end(run):
    Path("job.py").write_text(JOB + OPAQUE)
    said = succeeds(run("train job.py:with_function --steps 1 --mode data --out run"))
    assert "resumed" not in said and saved_steps("run") == [1]
    said = succeeds(run("train job.py --steps 1 --mode data --out other"))
    assert "can't be resumed: the optimizer's state holds a pathlib" in said
    torch.testing.assert_close(*(load_file(f"{out}/model.safetensors") for out in ("run", "other")))
    assert run("train job.py --steps 1 --mode data --out third --checkpoint-every 9")[0] == 2


def test_nodes_that_dont_match_the_plan_or_share_no_folder_are_refused(ranks, tmp_path):
    def work():
        rank, batch = torch.distributed.get_rank(), (torch.ones(4, 4), torch.ones(4, 4))
        options = {"loss_fn": torch.nn.functional.mse_loss, "mode": "data", "cluster": "2x2xH100"}
        plan = shardwright.plan(torch.nn.Linear(4, 4), batch, **options)
        with pytest.MonkeyPatch.context() as patch:
            for nodes, message in [("0001", r"nodes have 3 \+ 1"), ("0101", "consecutive")]:
                patch.setenv("GROUP_RANK", nodes[rank])
                with pytest.raises(shardwright.ShardwrightError, match=message):
                    check_hardware(plan)
            patch.setenv("GROUP_RANK", "0011"[rank])
            check_hardware(plan)
        (own := tmp_path / str(rank // 2)).mkdir(exist_ok=True)
        with pytest.raises(shardwright.ShardwrightError, match="isn't the same folder on all"):
            run_folder.check_shared(own)

    ranks(4).run(work)
    assert list(tmp_path.glob("*/*")) == []


def test_a_transformers_model_resumes_in_its_text_and_exports_with_its_last_loss(run):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 260}
    transformers.GPT2Config(**sizes).save_pretrained("tiny")
    text = "".join(f"line {number} of the text\n" for number in range(12))
    Path("some.txt").write_text(text)
    Path("held.jsonl").write_text(json.dumps({"text": text[:63]}))
    line = "train hf:tiny --batch 4 --seq 16 --data some.txt --eval-data held.jsonl --lr 0.02"
    line += " --mode fsdp --tensorboard"
    succeeds(run(f"{line} --steps 5 --out straight"))
    succeeds(run(f"{line} --steps 2 --out run"))
    assert "n_inner was not set" in run(f"{line} --steps 5 --out run --set n_inner=8")[1]
    Path("some.txt").write_text("another " + text)
    assert "checksum of --data was" in run(f"{line} --steps 5 --out run")[1]
    Path("some.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    succeeds(run(f"{line} --steps 5 --out run"))
    assert metrics("run", "loss") == metrics("straight", "loss")
    rates = [64 / time_s for time_s in metrics("run", "step_time_s")]
    assert metrics("run", "tokens_per_s") == pytest.approx(rates)

    shutil.rmtree("tiny")
    assert main(["export", "run/checkpoints/step-00000005", "-o", "exported"]) == 0
    for folder in ("exported", "run/model"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = tokenizer(text[:63], return_tensors="pt").input_ids.view(4, 16)
        loss = model(tokens, labels=tokens).loss.item()
        assert loss == pytest.approx(metrics("run", "eval_loss")[-1], rel=1e-5)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shown = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in shown] == pytest.approx(metrics("run", "loss"))


def test_the_lora_example_trains_only_adapters_that_peft_loads(run, monkeypatch):
    import peft

    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=260)
    (base := transformers.GPT2LMHeadModel(config)).save_pretrained("base")
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained("base")
    for name in ("lora.py", "tiny_gpt.txt"):
        text = (Path(__file__).parents[2] / "examples" / name).read_text()
        Path(name).write_text(text.replace("distilbert/distilgpt2", "base"))
    succeeds(run("train lora.py --steps 2 --lr 0.05 --mode fsdp --out run"))

    monkeypatch.setattr(sys, "argv", ["lora.py", "run/model.safetensors", "adapter"])
    (held_out,) = runpy.run_path("lora.py", run_name="__main__")["job"].eval_data()
    tuned = peft.PeftModel.from_pretrained(base, "adapter").eval()
    assert tuned(**held_out).loss.item() == pytest.approx(metrics("run", "eval_loss")[-1], rel=1e-5)
    with tuned.disable_adapter():
        assert tuned(**held_out).loss.item() > metrics("run", "eval_loss")[-1] + 1e-3
