"""`train` on ranks that are already running, as under torchrun: resuming, stopping and export."""

import errno
import json
import os
import runpy
import shutil
import sys
import tarfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.optim import lr_scheduler
from train_runs import command_on, metrics, succeeds

import shardwright
from costmodel.cluster_file import load_cluster
from executor.checkpoint import file_format
from executor.init import weight_files
from executor.launch.node_check import check_hardware
from planner.capture.batch import checksum
from shardwright.cli import main
from shardwright.commands.model_spec import FileSpec
from shardwright.train import released_runs, run_folder
from shardwright.train.batches import are_same_batches
from shardwright.train.loop import Training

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

class Late(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["log"] = pathlib.Path()

late = dataclasses.replace(job, optimizer=Late)
"""


@pytest.fixture
def run(ranks, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOB)
    return command_on(ranks, tmp_path, monkeypatch)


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


def test_epochs_of_a_job_are_counted_and_weight_decay_spares_its_biases(run):
    line = "train job.py --mode data --lr 0.1 --optimizer sgd --out run"
    succeeds(run(f"{line} --epochs 1 --weight-decay 0.5"))
    assert (
        "--weight-decay was 0.5, and is now 0.2" in run(f"{line} --epochs 2 --weight-decay 0.2")[1]
    )
    job, expected = runpy.run_path("job.py")["job"], []
    model = job.model()
    for decay in (0.5, 0.2):
        for x, y in job.data():
            (loss := job.loss_fn(model(x), y)).backward()
            for weight in model.parameters():
                weight.data -= 0.1 * (weight.grad + decay * weight.data * (weight.dim() > 1))
            model.zero_grad()
            expected.append(loss.item())
    assert metrics("run", "loss") == pytest.approx(expected, rel=1e-5)
    assert metrics("run", "epoch") == [1] * 4 + [2] * 4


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


def weights_at(folder, step):
    saved = file_format.read(run_folder.checkpoint_path(Path(folder), step))
    return {key: weight_files.whole(entry) for key, entry in saved.tensors.items()}


def writing_after(wait):
    """A patch that calls `wait` with the checkpoint's step before each tensor is written."""

    def save(tensor, file):
        wait(int(Path(file.name).parts[-3][5:]))
        torch.save(tensor, file)

    return [("executor.checkpoint.writer.save_with_checksums", save)]


def until_recorded(step):
    deadline_s = time.monotonic() + 60
    while len(Path("run/metrics.jsonl").read_text().splitlines()) < step:
        assert time.monotonic() < deadline_s, "the save blocks the steps"
        time.sleep(0.01)


SAVING = "train job.py --mode fsdp --lr 0.1 --checkpoint-every 2"


def test_steps_go_on_while_a_checkpoint_of_its_own_step_is_written_if_the_host_has_room(run):
    late = writing_after(lambda step: until_recorded(4))
    succeeds(run(f"{SAVING} --steps 4 --out run", patches=late))

    def blocking(_):
        assert threading.current_thread() is threading.main_thread()

    def little_room():
        return 2**60 if torch.distributed.get_rank() == 0 else 0

    patches = [
        *writing_after(blocking),
        ("executor.launch.hardware.host_bytes_per_rank", little_room),
    ]
    succeeds(run(f"{SAVING} --steps 4 --out blocking", patches=patches))
    for step in (2, 4):
        expected = weights_at("blocking", step)
        torch.testing.assert_close(weights_at("run", step), expected, rtol=0, atol=0)


def test_a_background_save_that_fails_ends_the_run_and_keeps_the_one_before(run):
    def full_disk(step):
        if step == 4 and torch.distributed.get_rank() == 1:
            raise OSError(errno.ENOSPC, "No space left")

    status, said = run(f"{SAVING} --steps 9 --out run", patches=writing_after(full_disk))
    assert status == 1 and "step-00000004: No space left" in said
    assert [path.name for path in run_folder.complete_checkpoints(Path("run"))] == ["step-00000002"]
    assert weights_at("run", 2)


@pytest.mark.parametrize(("fault", "status", "kept"), [("nan 4", 1, [2]), ("term 3", 143, [2, 3])])
def test_a_run_that_fails_or_stops_waits_for_the_save_that_is_under_way(run, fault, status, kept):
    late = writing_after(lambda step: (until_recorded(3), time.sleep(0.02)))
    assert run(f"{SAVING} --steps 9 --out run", fault=fault, patches=late)[0] == status
    assert [int(path.name[5:]) for path in run_folder.complete_checkpoints(Path("run"))] == kept


LINE = "train job.py --mode data --checkpoint-every 1 --out run"


def test_the_first_steps_correct_the_cluster_once_and_change_no_weight(run):
    said = succeeds(run("train job.py --mode fsdp --steps 12 --out run"))
    assert said.count("Wrote run/cluster.toml") == 1 and "without advice" not in said
    assert load_cluster("run/cluster.toml").devices == 2
    put("other/cluster.toml", "mine")
    assert "Wrote" not in succeeds(run("train job.py --mode fsdp --steps 12 --out other"))
    assert Path("other/cluster.toml").read_text() == "mine"
    assert metrics("run", "loss") == metrics("other", "loss")


def test_a_change_on_resuming_is_refused_or_else_applied_and_named(run):
    succeeds(run(f"{LINE} --steps 2 --lr 0.05"))
    before = Path("run/plan.json").read_bytes()
    for change, source, message in [
        ("--steps 3 --seed 1", JOB, "--seed was 0, and is now 1"),
        ("--steps 3 --optimizer sgd", JOB, "optimizer was adamw, and is now sgd"),
        ("--steps 1", JOB, "has taken 2 steps"),
        ("--steps 3", JOB.replace("16", "12"), "'0.weight' is [16, 8], and the model's is [12, 8]"),
        ("--steps 3", JOB.replace("seed(2)", "seed(3)"), "other starting weights"),
        ("--steps 2", JOB.replace("seed(2)", "seed(3)"), "other starting weights"),
        ("--steps 3", JOB.replace("X[:32]", "X[8:]"), "other data: its first 2 batches"),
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

    Path("job.py").write_text(JOB.replace("Tanh", "SiLU"))
    said = succeeds(run(f"{LINE} --steps 3 --lr 0.01 --clip 1"))
    assert "lr was 0.05, and is now 0.01" in said and "--clip was not set, and is now 1" in said
    assert "'1' was Tanh(), and is now SiLU()" in said
    said = succeeds(run(f"{LINE} --steps 4"))
    assert "Keeping the run's --clip 1.0" in said and "Keeping the run's lr 0.01" in said
    assert metrics("run", "lr") == [0.05, 0.05, 0.01, 0.01] and metrics("run", "grad_norm")[3]


def test_weights_and_batches_that_are_new_at_each_start_do_not_lock_a_run_out(run):
    Path("job.py").write_text(
        JOB.replace("manual_seed(1)", "seed()").replace("manual_seed(2)", "seed()")
    )
    succeeds(run(f"{LINE} --steps 1", size=1))
    assert "can't be compared" in succeeds(run(f"{LINE} --steps 2", size=1))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(path, text='{"step": 7, "loss": 1}\n'):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoints/step-00001000/model.pth",
        "metrics.jsonl",
        "plan.json",
        "report.html",
        "model.safetensors",
        "shardwright-files.json",
    ],
)
def test_a_folder_with_a_file_of_another_tool_in_the_way_is_left_as_it_is(run, name):
    put(f"run/{name}")
    before = contents("run")
    assert run(f"{LINE} --steps 1")[0] == 2 and contents("run") == before


@pytest.mark.parametrize("before", ["", '{"step": 1, "acc": 0.5}\n'])
def test_a_line_of_another_tool_that_is_cut_off_is_left_as_it_is(run, before):
    put("run/metrics.jsonl", before + '{"step": 2, "acc": 0.')
    files = contents("run")
    assert "metrics.jsonl is in the way" in run(f"{LINE} --steps 1")[1] and contents("run") == files


def test_what_a_user_adds_to_a_run_or_changes_in_it_stays(run):
    assert (
        main(["plan", "job.py", "--mode", "data", "-o", "plan.json", "--report", "report.html"])
        == 0
    )
    Path("run").mkdir()
    for name in ("plan.json", "report.html"):
        shutil.copy(name, "run")
    assert "run/plan.json is in the way" in run("train job.py --mode fsdp --steps 1 --out run")[1]
    line = "train job.py --plan run/plan.json --checkpoint-every 1 --out run"
    succeeds(run(f"{line} --steps 2"))
    first, second = sorted(Path("run/checkpoints").iterdir())
    added = [first / "notes.txt", next(first.glob("shards-*")) / "mine.pt"]
    for path in [*added, "run/checkpoints/step-00000099/model.pth"]:
        put(path)
    second.rename("kept")
    second.symlink_to(Path("kept").absolute())
    kept = contents("kept")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 3, "predicted_step_time_s": 1}\n{"step": 9, "note": "mine"}')

    Path("run/model.safetensors").rename("weights")
    put("run/model.safetensors")
    assert "run/model.safetensors is in the way" in run(f"{line} --steps 5")[1]
    Path("weights").replace("run/model.safetensors")
    succeeds(run(f"{line} --steps 5"))

    assert sorted(contents(first)) == added and contents("kept") == kept
    assert saved_steps("run") == [1, 2, 4, 5, 99]
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 9, 3, 4, 5]
    assert all(
        Path(x).read_bytes() == Path("run", x).read_bytes() for x in ("plan.json", "report.html")
    )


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


def test_state_that_cannot_be_saved_is_refused_before_any_step_is_recorded(run):
    Path("job.py").write_text(JOB + OPAQUE)
    succeeds(run("train job.py:with_function --steps 1 --mode data --out run"))
    for name, fault in (("job", "nan 1"), ("late", "term 1")):  # the first never gets to its fault
        status, said = run(f"train job.py:{name} --steps 3 --mode data --out {name}", fault=fault)
        assert status == 2 and "couldn't be saved: the optimizer's state holds a pathlib" in said
        assert metrics(name, "loss") == []


def test_a_job_can_vouch_for_the_classes_of_its_state(run):
    vouching = OPAQUE.replace("pathlib.Path()", "argparse.Namespace()")
    vouching += "import argparse\ntorch.serialization.add_safe_globals([argparse.Namespace])\n"
    Path("job.py").write_text(JOB + vouching)
    for steps in (1, 2):
        succeeds(run(f"{LINE} --steps {steps}"))
    assert saved_steps("run") == [1, 2]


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
    Path("held.jsonl").write_text(json.dumps({"text": text[:61]}))
    line = "train hf:tiny --batch 4 --seq 16 --data some.txt --eval-data held.jsonl --lr 0.02"
    line += " --mode fsdp --tensorboard"
    assert "starts from random ones" in succeeds(run(f"{line} --steps 5 --out straight"))
    succeeds(run(f"{line} --steps 2 --out run"))
    assert "n_inner was not set" in run(f"{line} --steps 5 --out run --set n_inner=8")[1]
    Path("some.txt").write_text("another " + text)
    assert "checksum of the text of --data was" in run(f"{line} --steps 5 --out run")[1]
    Path("some.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    succeeds(run(f"{line} --steps 5 --out run"))
    assert metrics("run", "loss") == metrics("straight", "loss")
    counts = [64, 64, 64, len(text) + 1 - 3 * 64, 64]  # the epoch's last batch is padded
    rates = np.divide(counts, metrics("run", "step_time_s"))
    assert metrics("run", "epoch") == [1, 1, 1, 1, 2]
    assert metrics("run", "tokens_per_s") == pytest.approx(rates)

    shutil.rmtree("tiny")
    put("taken/tokenizer_config.json")
    assert main(["export", "run", "-o", "taken"]) == 2 and len(contents("taken")) == 1
    assert main(["export", "run/checkpoints/step-00000005", "-o", "exported"]) == 0
    for folder in ("exported", "run/model"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = torch.tensor(tokenizer(text[:61]).input_ids + [-100] * 2).view(4, 16)
        loss = model(tokens.clamp(min=0), labels=tokens).loss.item()
        assert loss == pytest.approx(metrics("run", "eval_loss")[-1], rel=1e-5)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shown = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in shown] == pytest.approx(metrics("run", "loss"))


@pytest.fixture
def released(run):
    """What release 0.1.0 left in `run`, with its inputs and without the paths in its plan:

    train hf:base --devices 2 --mode fsdp --batch 4 --seq 8 --data text.txt --lr 0.01 --warmup 8
        --clip 0.5 --seed 3 --steps 4 --out run

    The model is a tiny OPT with layer-drop in its config. Its tokens are characters, after a BOS.
    """
    with tarfile.open(Path(__file__).with_name("released_run.tar.xz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            Path(member.name).parent.mkdir(parents=True, exist_ok=True)
            Path(member.name).write_bytes(archive.extractfile(member).read())


def test_a_released_run_goes_on_with_its_own_state_and_settings_from_half_its_epoch(run, released):
    line = "train hf:base --data text.txt --mode data --checkpoint-every 1 --out run"
    checkpoint = file_format.read(Path("run/checkpoints/step-00000004"))
    model = transformers.OPTForCausalLM.from_pretrained("run/model", layerdrop=0.0)
    optimizer = torch.optim.AdamW(model.parameters())
    for name, parameter in model.named_parameters():
        optimizer.state[parameter]["step"] = torch.tensor(4.0)
        for key in ("exp_avg", "exp_avg_sq"):
            entry = checkpoint.tensors[f"optimizer.{name}.{key}"]
            box = tuple(slice(0, size) for size in entry.shape)
            optimizer.state[parameter][key] = entry.read(box, entry.dtype, "cpu")
    # It had 8 batches an epoch, and took 4. With the blank lines there are 16.
    text = Path("text.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained("base")(text).input_ids
    seed = checkpoint.values["extra"]["data"]["epoch"]["seed"]
    rows = torch.tensor(tokens[:512]).view(64, 8)[
        np.random.RandomState([seed, 1, 0]).permutation(64)
    ]
    expected = metrics("run", "loss")
    for step, batch in enumerate(rows.split(4)[8:11], start=5):
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 0.01 * step / 8
        optimizer.step()
        expected.append(loss.item())
    for name in ("run/model/README.md", "run/checkpoints/step-00000004/hf/notes.txt"):
        put(name)

    Path("text.txt").write_text(text + "1")
    assert "checksum of --data was" in run(f"{line} --steps 6")[1]
    Path("text.txt").write_text(text)
    assert "same share of the epoch: 50%" in succeeds(run(f"{line} --steps 6"))
    assert "share of the epoch" not in succeeds(run(f"{line} --steps 7"))

    assert metrics("run", "loss") == pytest.approx(expected, rel=1e-5)
    trained = transformers.OPTForCausalLM.from_pretrained("run/model")
    torch.testing.assert_close(trained.lm_head.weight, model.lm_head.weight)
    assert [path.name for path in contents(checkpoint.folder)] == ["notes.txt"]
    assert Path("run/model/README.md").exists()


def test_files_that_the_release_may_not_have_written_are_refused_or_else_copied(run, released):
    line = "train hf:base --data text.txt --mode data --steps 5 --out run"
    weights = Path("base/model.safetensors").read_bytes()
    for name, content in {
        "plan.json": Path("run/plan.json").read_bytes().replace(b"fsdp", b"data"),
        "model/config.json": Path("run/model/config.json").read_bytes() + b" ",
        "model/model.safetensors": weights,
    }.items():
        Path("run", name).rename("aside")
        Path("run", name).write_bytes(content)
        before = contents("run")
        assert f"run/{name} is in the way" in run(line)[1] and contents("run") == before
        Path("aside").replace(Path("run", name))

    # As if exported at a step that is no longer kept.
    Path("run/model/model.safetensors").write_bytes(weights)
    os.utime("run/model/model.safetensors", (0, 0))
    assert "run/earlier now holds a copy" in succeeds(run(line))
    assert Path("run/earlier/model/model.safetensors").read_bytes() == weights
    assert Path("run/model/model.safetensors").read_bytes() != weights


def test_a_released_jobs_place_in_its_data_is_checked_by_its_last_batch():
    batches = list(torch.arange(6.0).view(3, 2))
    saved = {"count": 2, "last": checksum([batches[1]])}
    training = Training(FileSpec(Path("job.py")), None, "sgd", None)
    for data, is_same in ((batches, True), (batches[::2], False)):
        job = shardwright.Job(torch.nn.ReLU, data[0], data.copy)
        position = released_runs._data_position(saved, training, job)
        assert are_same_batches(training.batches(job).go_to(position), position) == is_same


def test_a_released_run_keeps_its_set_and_its_plan(run, released):
    # As if it had been started with --set, to the value that it saved.
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"activation_function": "silu"}))
    line = "train hf:base --data text.txt --mode fsdp --out run --steps"
    assert "and is now silu" in run(f"{line} 5 --set activation_function=silu")[1]
    cluster = shardwright.Plan.load("run/plan.json").cluster
    saved = file_format.read(Path("run/checkpoints/step-00000004")).values["extra"]["plan"]
    patches = [  # its machine, and the digest that its plan had with the paths
        ("shardwright.commands.request.local_cluster", lambda devices: cluster),
        ("planner.plan.plan_file.digest", lambda plan: saved),
    ]
    for steps in (5, 6):
        said = succeeds(run(f"{line} {steps}", patches=patches))
        assert "activation_function relu" in said and "Planning" not in said


def test_a_released_run_without_a_checkpoint_starts_again_and_then_knows_its_inputs(run, released):
    shutil.rmtree("run/model")
    Path("run/checkpoints/step-00000004/shardwright-checkpoint.json").unlink()
    line = "train hf:base --batch 4 --seq 8 --data text.txt --mode data --out run"
    succeeds(run(f"{line} --steps 1 --set layerdrop=0"))
    assert len(metrics("run", "loss")) == 1 and saved_steps("run") == [1]

    shutil.copytree("base", "moved")
    model = transformers.OPTForCausalLM.from_pretrained("moved")
    model.model.decoder.layers[0].fc1.weight.data[3, 5] += 0.001
    model.save_pretrained("base")
    assert "other values in 'model.decoder.layers.0.fc1.weight'" in run(f"{line} --steps 2")[1]
    words = Path("moved/tokenizer.json").read_text()
    Path("base/tokenizer.json").write_text(words.replace('"9"', '"x"'))
    assert "checksum of the tokenizer was" in run(f"{line} --steps 2")[1]

    # The same weights in other files, and under a plan with stages.
    model = transformers.OPTForCausalLM.from_pretrained("moved")
    Path("moved/model.safetensors").rename("weights")
    model.save_pretrained("moved", max_shard_size="1KB")
    line = "train hf:moved --data text.txt --stages 2 --out run --steps 2"
    put("run/model/generation_config.json")
    assert "run/model/generation_config.json is in the way" in run(line)[1]
    Path("run/model/generation_config.json").unlink()
    assert "Resuming after step 1" in succeeds(run(line))


def test_the_lora_example_trains_only_adapters_that_peft_loads(run, monkeypatch):
    import peft

    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=260)
    (base := transformers.GPT2LMHeadModel(config)).save_pretrained("base")
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained("base")
    for name in ("lora.py", "tiny_gpt.txt"):
        text = (Path(__file__).parents[3] / "examples" / name).read_text()
        Path(name).write_text(text.replace("distilbert/distilgpt2", "base"))
    succeeds(run("train lora.py --steps 2 --lr 0.05 --mode fsdp --out run"))

    monkeypatch.setattr(sys, "argv", ["lora.py", "run/model.safetensors", "adapter"])
    (held_out,) = runpy.run_path("lora.py", run_name="__main__")["job"].eval_data()
    tuned = peft.PeftModel.from_pretrained(base, "adapter").eval()
    assert tuned(**held_out).loss.item() == pytest.approx(metrics("run", "eval_loss")[-1], rel=1e-5)
    with tuned.disable_adapter():
        assert tuned(**held_out).loss.item() > metrics("run", "eval_loss")[-1] + 1e-3
