"""`train` on conversations gives the losses of a plain loop that takes them one at a time."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from chat_models import byte_tokenizer, chat, write_records
from safetensors.torch import load_file
from small_models import transformer
from train_runs import command_on, metrics, succeeds

import shardwright
from executor.checkpoint import file_format
from shardwright.cli import main
from shardwright.train.weight_decay import decay_groups

TURNS = [("Hi", "Hello there."), ("2 + 2?", "4"), ("A", "B", "C", "D, then E")]
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
LINE = "train hf:base --data chats.jsonl --batch 4 --seq 48 --lr 0.01 --out run"


@pytest.fixture
def run(ranks, tmp_path, monkeypatch):
    return command_on(ranks, tmp_path, monkeypatch)


def save_base(kind="llama", dtype=torch.bfloat16, **sizes):
    model = transformer(kind, vocab_size=264, max_position_embeddings=64, **sizes)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.to(dtype).save_pretrained("base")
    byte_tokenizer(TEMPLATE).save_pretrained("base")
    write_records(Path("chats.jsonl"), [chat(*turns) for turns in TURNS])


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def assistant_loss(model):
    tokenizer, terms = byte_tokenizer(), []
    for turns in TURNS:
        ids, counts = [], []
        for number, content in enumerate(turns):
            part = tokenizer(f"{content}</s>").input_ids
            ids, counts = ids + part, counts + [False] + [number % 2 == 1] * (len(part) - 1)
        logits, targets = model(torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:])
        terms.append(
            torch.nn.functional.cross_entropy(logits, targets, reduction="none")[counts[1:]]
        )
    return torch.cat(terms).mean()


def plain_losses(model, steps, weight_decay):
    trained = [x for x in model.parameters() if x.requires_grad]
    groups = [
        {"params": [x for x in trained if x.dim() > 1], "weight_decay": weight_decay},
        {"params": [x for x in trained if x.dim() == 1], "weight_decay": 0},
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr=0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := assistant_loss(model)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--mode fsdp", "--pack --stages 2 --micro-batches 2"])
def test_conversations_train_resume_and_export_in_the_dtype_that_came_in(run, flags):
    save_base()
    succeeds(run(f"{LINE} {flags} --epochs 2 --weight-decay 2 --eval-data chats.jsonl"))
    Path("run/.shardwright-data-0123abcd").mkdir()  # as a killed run leaves it
    succeeds(run(f"{LINE} {flags.removeprefix('--pack')} --epochs 3"))

    expected = plain_losses(load("base"), 4, weight_decay=2)
    assert metrics("run", "loss") == pytest.approx(expected[:3], rel=1e-4)
    assert metrics("run", "eval_loss")[1] == pytest.approx(expected[2], rel=1e-4)
    assert metrics("run", "epoch") == [1, 2, 3] and metrics("run", "time_left_s")[-1] == 0
    assert metrics("run", "tokens") == [sum(len(x) + 2 for turns in TURNS for x in turns)] * 3
    assert not any(metrics("run", "mfu")) and not list(Path("run").glob(".*"))
    assert main(["export", "run", "-o", "wide", "--dtype", "fp32"]) == 0
    assert main(["export", "run", "-o", "merged", "--merge"]) == 2
    wide, tuned = load("wide", "auto"), load("run/model", "auto")
    assert assistant_loss(wide).item() == pytest.approx(expected[3], rel=1e-4)
    assert {x.dtype for x in load_file("run/model/model.safetensors").values()} == {tuned.dtype}
    torch.testing.assert_close(list(tuned.parameters()), list(wide.bfloat16().parameters()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [("llama", "--mode tensor --pack"), ("gpt2", "--stages 2"), ("mixtral", "--mode fsdp --pack")],
)
def test_lora_keeps_only_adapters_which_peft_loads_and_merges_alike(run, kind, flags):
    save_base(kind, tie_word_embeddings=True)
    if kind == "gpt2":  # a form that can't be read shard by shard
        torch.save(load("base", "auto").state_dict(), "base/pytorch_model.bin")
        Path("base/model.safetensors").unlink()
    succeeds(run(f"{LINE} {flags} --lora 2 --lr 0 --steps 1"))
    adapted = peft.PeftModel.from_pretrained(load("base"), "run/model", is_trainable=True)
    shutil.rmtree("run")
    succeeds(run(f"{LINE} {flags} --lora 2 --steps 2"))
    assert "--lora was 2, and is now 4" in run(f"{LINE} {flags} --lora 4 --steps 3")[1]
    succeeds(run(f"{LINE} {flags} --steps 3"))

    expected = plain_losses(adapted, 4, weight_decay=0.01)
    assert (
        metrics("run", "loss") == pytest.approx(expected[:3], rel=1e-4)
        and expected[3] < expected[0]
    )
    assert all(
        ".lora_" in x for x in file_format.read(Path("run/checkpoints/step-00000003")).tensors
    )
    stored = [
        x for x in shardwright.Plan.load("run/plan.json").program.ops if x.kind == "parameter"
    ]
    assert all((x.outputs[0].dtype == "bfloat16") == ("lora_" not in x.name) for x in stored)
    assert main(["export", "run", "-o", "merged", "--merge", "--dtype", "fp32"]) == 0
    assert main(["export", "run", "-o", "half", "--merge"]) == 0
    assert load("half", "auto").dtype == torch.bfloat16
    for tuned in (
        peft.AutoPeftModelForCausalLM.from_pretrained("run/model").float(),
        load("merged"),
    ):
        assert assistant_loss(tuned).item() == pytest.approx(expected[3], rel=1e-4)

    other = load("base", "auto")
    other.get_input_embeddings().weight.data[5] += 0.1
    other.save_pretrained("base")
    assert main(["export", "run", "-o", "other", "--merge"]) == 2
    assert "other starting weights" in run(f"{LINE} {flags} --steps 4")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        ("mamba", {"state_size": 2}, "takes no position_ids"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, "layers"),
        ("roberta", {"is_decoder": True}, "its padding index"),
        ("openai-gpt", {}, "see the one before it"),
    ],
)
def test_a_model_whose_packed_samples_would_see_each_other_is_refused(run, kind, sizes, message):
    save_base()
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 264}
    config = transformers.AutoConfig.for_model(kind, **small, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    status, said = run(f"{LINE} --pack --mode data")
    assert status == 2 and message in said and "Leave out --pack" in said


@pytest.mark.slow
def test_a_model_that_would_learn_to_copy_its_input_is_refused(run):
    save_base()
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(vocab_size=264, d_model=16, encoder_layers=1, **sizes)
    transformers.BartForCausalLM(config).save_pretrained("base")
    status, said = run(f"{LINE} --mode data")
    assert status == 2 and "doesn't shift its labels" in said
    save_base("mixtral", output_router_logits=True)  # it shifts, and has an auxiliary loss
    succeeds(run(f"{LINE} --mode data", patches=[("shardwright.train.loop.has_own_loss", bool)]))


def test_a_bad_record_stops_the_command_before_it_makes_a_folder(run):
    save_base()
    with open("chats.jsonl", "a") as file:
        file.write(json.dumps(chat("a", "b")).replace("user", "human"))
    status, said = run(LINE)
    assert status == 2 and "chats.jsonl, line 4: the role 'human'" in said
    assert not Path("run").exists()


def test_a_held_out_file_in_the_folder_of_the_data_is_named(run):
    save_base()
    write_records(Path("more.jsonl"), [chat("a", "b")])
    said = run(f"{LINE} --data *.jsonl --eval-data more.jsonl --seq 2")[1]
    assert "more.jsonl is in both --data and --eval-data" in said


def test_norms_and_biases_of_any_shape_do_not_decay():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm((2, 2)))
    model.expert_bias = torch.nn.Parameter(torch.ones(2, 2))
    decayed, spared = decay_groups(model, 0.1)
    assert decayed["params"] == [model[0].weight] and len(spared["params"]) == 4
