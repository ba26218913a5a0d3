"""The command, as a user runs it: in this process where it can, with real ranks where it must."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import typer
from safetensors.torch import load_file

from shardwright import Plan
from shardwright.cli import main
from shardwright.cli.app import app
from shardwright.commands import messages

ROOT = Path(__file__).parents[3]
JOB = """
import os, sys, warnings
import torch, shardwright

print("noise from Python")
os.write(1, b"noise from C\\n")
warnings.warn("a warning\\nof two lines")
torch.manual_seed(1)
X, Y = torch.randn(20, 8), torch.randn(20, 8)

def model():
    torch.manual_seed(2)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    net[2].weight = net[0].weight
    return net

def data():
    assert "RANK" not in os.environ or "ortools" not in sys.modules
    return zip(X.split(8), Y.split(8))

loss_fn = torch.nn.functional.mse_loss
optimizer = lambda parameters: torch.optim.SGD(parameters, lr=9.0, momentum=0.9)
job = shardwright.Job(model, (X[:8], Y[:8]), data, optimizer, loss_fn)
other = shardwright.Job(lambda: torch.nn.Linear(8, 8), job.batch, loss_fn=loss_fn)
"""
DYING_JOB = """
open(f"{os.getpid()}.pid", "w").close()

def failing_data():
    yield X[:8], Y[:8]
    if os.environ["RANK"] == "1":
        raise OSError("the disk is gone")

job = shardwright.Job(model, job.batch, failing_data, optimizer, loss_fn)
"""


@pytest.fixture(autouse=True)
def _in_a_users_folder(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr("shardwright.commands.messages.warned", set())


def run(capfd, line):
    status = main(line.split())
    return status, *capfd.readouterr()


def save_model_with_own_code(folder, **config):
    Path(folder).mkdir()
    classes = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    Path(folder, "config.json").write_text(json.dumps({**config, "auto_map": classes}))
    Path(folder, "mine.py").write_text("open('ran', 'w').close()")


def losses_in(folder):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert all(line["step_time_s"] > 0 for line in lines)
    return [line["loss"] for line in lines]


def test_help_does_not_import_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "shardwright", "train", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--steps" in done.stdout and "typer" in imported and "torch" not in imported


def test_the_version_is_the_packages(capfd):
    status, out, _ = run(capfd, "--version")
    name, version = out.split()
    assert (status, name) == (0, "shardwright")
    assert f"\nversion = {version}\n" in (ROOT / "setup.cfg").read_text()


@pytest.mark.parametrize(
    ("term", "flag"),
    [
        ("ZeRO", "--mode"),
        ("FSDP", "--mode"),
        ("data parallel", "--mode"),
        ("tensor parallel", "--mode"),
        ("pipeline parallel", "--stages"),
        ("activation checkpointing", "--recompute"),
        ("gradient accumulation", "--micro-batches"),
        ("mixed precision", "--precision"),
        ("learning rate", "--lr"),
        ("CPU offload", "--pin"),
        ("CPU offload", "--offload"),
    ],
)
def test_the_fields_term_leads_to_its_flag_in_the_help_and_the_glossary(term, flag):
    parameters = typer.main.get_command(app).commands["train"].params
    assert term.lower() in next(x.help for x in parameters if flag in x.opts).lower()
    lines = (ROOT / "docs/glossary.md").read_text().lower().splitlines()
    assert any(term.lower() in line and flag in line for line in lines)


def test_json_is_alone_on_stdout_and_the_plan_is_saved(capfd, tmp_path):
    status, out, err = run(
        capfd, "plan job.py --cluster 4xcpu --mode data --mesh 4 --json -o p.json"
    )
    assert status == 0
    assert json.loads(out) == Plan.load("p.json").summary()
    assert json.loads(out)["mesh"] == [4]
    assert "noise from Python" in err and "noise from C" in err
    assert {path.name for path in tmp_path.iterdir()} == {"job.py", "p.json"}


def test_memory_counts_the_jobs_own_optimizer(capfd):
    Path("plain.py").write_text(JOB.replace("data, optimizer,", "data, None,"))

    def peak(arguments):
        out = run(capfd, f"plan {arguments} --mode data --json")[1]
        return json.loads(out)["peak_memory_bytes"]

    assert peak("job.py") == peak("plain.py --optimizer momentum") < peak("plain.py")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan", "Missing argument"),
        ("plan job.py --clutser 2xcpu", "--cluster"),
        ("plan job.py --mesh 8,4", "8x4"),
        ("plan job.py --cluster job.py", "cluster file job.py"),
        ("plan job.py --mode fast", "fast"),
        ("plan job.py --memory 100", "memory"),
        ("plan job.py --pin nothing=((2,1),)", "nothing"),
        ("plan job.py --optimizer adamw", "counts as momentum"),
        ("plan job.py -o missing/p.json", "there is no folder missing"),
        ("plan job.py -o job.py", "would overwrite an input"),
        ("verify job.py --devices 0", "--devices"),
        ("verify job.py --devices 3 --cluster 2xcpu", "the cluster has 2 devices"),
        ("verify job.py --cluster 200000xcpu", "too little memory"),
        ("verify job.py --plan job.py", "job.py"),
        ("verify job.py --plan p.json --no-alltoall", "Leave out either it or --no-alltoall"),
        ("train job.py --steps 1 --out job.py", "is a file"),
        ("train job.py --steps 1 --out run --lr nan", "--lr is nan"),
        ("train job.py --steps 1 --out job.py/run", "can't be written"),
        ("train job.py --steps 1 --out run --clip 0", "--clip is 0"),
        ("train job.py --steps 1 --out run --decay fast", "linear, cosine"),
        ("train job.py --steps 1 --out run --eval-every 2", "an eval_data function"),
        ("train job.py --steps 1 --out run --nnodes 2", "needs --rdzv-endpoint"),
        ("train job.py --steps 1 --out run --nnodes 2 --rdzv-endpoint :x", "HOST:PORT"),
        ("export run -o model", "no whole checkpoint in run"),
        ("train job.py --steps 1 --out run --data job.py", "--data is for hf: models"),
    ],
)
def test_bad_input_is_refused_before_ranks_start(capfd, monkeypatch, tmp_path, line, message):
    monkeypatch.setattr(
        "executor.launch.launcher._processes", lambda *_: pytest.fail("ranks started")
    )
    status, _, err = run(capfd, line)
    assert status == 2 and message in err.partition("error: ")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["job.py"]


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("plan missing.py", "there is no file missing.py", "Check the path"),
        ("plan hf:missing/", "there is no missing/config.json", "Check the folder's path"),
        ("plan hf:nobody/nothing", "the config of hf:nobody/nothing", "Check the name"),
        ("plan job.py --cluster 8xH1000", "unknown preset 'H1000'", "Did you mean 'H100'"),
        ("plan job.py --cluster bad.toml", "unknown key 'memroy'", "Did you mean 'memory'"),
        ("verify job.py --plan cut.json", "cut.json is damaged", "Make it again"),
        ("verify job.py --plan edited.json", "edited.json is damaged", "Make it again"),
        ("verify job.py:other --plan p.json", "another model", "Make a plan for this one"),
        ("verify job.py --plan p.json --devices 4", "is for 2 devices", "plan for 4"),
        ("train job.py --memory 100B --steps 1 --out run", "no plan fits", "more devices"),
        ("plan hf:remote", "Python code of its own", "--trust-remote-code"),
    ],
)
def test_a_common_mistake_gets_a_short_error_with_its_fix(capfd, monkeypatch, line, cause, fix):
    monkeypatch.setattr(
        "executor.launch.launcher._processes", lambda *_: pytest.fail("ranks started")
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("prompted"))
    Path("bad.toml").write_text('format = 1\n[device]\npreset = "H100"\nmemroy = "1 GiB"\n')
    save_model_with_own_code("remote", model_type="mine")
    if "--plan" in line:
        assert run(capfd, "plan job.py --cluster 2xcpu -o p.json")[0] == 0
        saved = Path("p.json").read_text()
        Path("cut.json").write_text(saved[: len(saved) // 2])
        Path("edited.json").write_text(saved.replace("[8,8]", "[8,4]"))

    status, _, err = run(capfd, line)

    message = err.partition("error: ")[2]
    assert status == 2 and cause in message and fix in message
    assert len(message.splitlines()) <= 3 and "Traceback" not in err
    assert not Path("run").exists() and not Path("ran").exists()


def test_a_models_own_code_runs_only_when_asked(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    save_model_with_own_code("known", model_type="gpt2", n_embd=8, n_layer=1, n_head=2)
    line = "plan hf:known --cluster 1xcpu --seq 4"
    assert run(capfd, line)[0] == 0 and not Path("ran").exists()
    run(capfd, f"{line} --trust-remote-code")
    assert Path("ran").exists()


def test_a_rank_that_dies_ends_the_command_with_its_error_and_no_rank_is_left(capfd):
    Path("dies.py").write_text(JOB + DYING_JOB)
    status, _, err = run(capfd, "train dies.py --devices 2 --steps 9 --out run")
    assert status == 1 and "Traceback" not in err
    assert "error: rank 1 failed: OSError: the disk is gone\n" in err and "dies.py:" in err
    pids = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(pids) == 3  # the command, which is this process, and its ranks
    for pid in set(pids) - {os.getpid()}:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_training_equals_a_plain_loop_and_a_finished_run_is_kept(capfd, tmp_path):
    assert run(capfd, "plan job.py --cluster 2xcpu --mode fsdp -o p.json")[0] == 0
    messages.warned.clear()
    line = "train job.py --plan p.json --steps 5 --lr 0.05 --out run"
    status, _, err = run(capfd, line)
    assert status == 0, err
    assert err.count("a warning") == err.count("warning: a warning of two lines\n") == 1
    assert "step 5/5" in err

    with pytest.warns(UserWarning):
        job = runpy.run_path("job.py")["job"]
    model, expected = job.model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for x, y in [*job.data(), *job.data()][:5]:
        optimizer.zero_grad()
        loss = job.loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses_in("run") == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(load_file("run/model.safetensors"), dict(model.state_dict()))
    assert Plan.load("run/plan.json").summary() == Plan.load("p.json").summary()
    assert {path.name for path in tmp_path.iterdir()} == {"job.py", "p.json", "run"}

    status, _, err = run(capfd, line)
    assert status == 0 and "already taken its 5 steps" in err and "step 5/5" not in err
    shutil.rmtree("run/checkpoints")  # as the first release left its runs
    status, _, err = run(capfd, line)
    assert status == 2 and "already holds trained weights" in err
    status, _, err = run(capfd, "export run -o other")
    assert status == 2 and "run/model.safetensors, load as they are" in err
    assert len(losses_in("run")) == 5


def test_a_loss_that_is_not_finite_stops_the_run(capfd):
    status, _, err = run(capfd, "train job.py:other --devices 1 --steps 9 --lr 1e30 --out run")
    assert status == 1 and "error: the loss is inf at step 2" in err
    assert "warning: no data" in err
    assert len(losses_in("run")) == 1 and not Path("run/model.safetensors").exists()


def test_a_transformers_model_learns_from_text_and_loads_again(capfd):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 260}
    transformers.GPT2Config(**sizes).save_pretrained("tiny")
    text = "the quick brown fox jumps over the lazy dog\n"
    Path("some.txt").write_text(text * 8)
    line = "train hf:tiny --batch 4 --seq 16 --data some.txt --steps 12 --lr 0.02 --out run"
    status, _, err = run(capfd, line)
    assert status == 0, err
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    tokens = tokenizer(text[:15], return_tensors="pt").input_ids
    assert model(tokens, labels=tokens).loss < losses_in("run")[0] - 1
    assert model.config.use_cache and model.lm_head.weight is model.transformer.wte.weight
    assert "lm_head.weight" not in load_file("run/model/model.safetensors")


def test_the_example_verifies(capfd, monkeypatch):
    monkeypatch.chdir(ROOT)
    status, out, err = run(capfd, "verify examples/tiny_gpt.py --devices 2 --mode tensor")
    assert status == 0, err
    assert "29 gradients" in out and "float64, with dropout off, to 1e-08" in out
