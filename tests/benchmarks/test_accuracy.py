import re

import pytest
import torch
import torch.nn.functional as F
from one_process import Net
from torch import nn

import shardwright
from benchmarks import accuracy
from benchmarks.accuracy_fit import StepFit
from benchmarks.accuracy_frameworks import FRAMEWORKS
from benchmarks.accuracy_models import LanguageModel, Sizes
from benchmarks.accuracy_range import fit_range, held
from benchmarks.accuracy_steps import Run, predict
from costmodel.fitted import FIGURES
from planner.plan.time_range import Exposure

CALLS = """\
system,gpu,nodes,gpus_per_node,network_gbit_per_gpu,collective,bytes,time_us
a,H200,1,4,,all_gather,1048576,20
b,NVIDIA A100-SXM4-40GB,4,8,100,AllReduce,1e9,20000
b,TPU,1,4,,alltoall,1024,10
b,H100,1,4,,broadcast,1024,10
b,H100,1,4,,sendrecv,1024,
"""
STEPS = "layers,hidden,heads,seq_len,global_batch,gpus,dp,tp,pp,micro_batch,step_time_s"


@pytest.fixture
def run(tmp_path, capsys):
    def output(text, encoding="utf-8"):
        (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
        accuracy.main([str(tmp_path / "rows.csv"), "--jobs", "1"])
        return capsys.readouterr().out

    return output


def figure(output):
    return float(re.search(r"([\d.]+)%\n\Z", output)[1])


def test_a_file_reads_the_same_however_it_was_saved(run):
    plain = run(CALLS)
    assert "2 of 5 rows" in plain and figure(plain) > 0
    assert re.findall("Not line (.*)", plain) == [
        "4: there is no preset for TPU",
        "5: no plan calls broadcast",
        "6: time_us is blank",
    ]
    assert run(CALLS.replace("\n", " \r\n") + ",,\r\n", "utf-8-sig") == plain
    assert run(CALLS.replace(",", "\t").replace("system", "System"), "utf-16") == plain


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        (CALLS.replace("bytes", "size"), "lacks the columns bytes"),
        (CALLS.replace("1048576", "1M"), "line 2: bytes is '1M'"),
        (CALLS.replace("1048576", "1,048,576"), "line 2 has 10 cells"),
        ("gpu,m,k,dtype,time_us\nH100,1,1,bf16,1", "of kernels, it lacks the columns n"),
        ("model,tokens_per_s_per_gpu\na,1", "benchmarks.throughput"),
        (CALLS.replace("H200", "X").replace("A100", "X"), "none of its rows"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(run, capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        run(text)
    assert message in capsys.readouterr().err


def test_a_training_row_gets_the_time_of_the_public_plan(run):
    with torch.device("meta"):
        model = LanguageModel(Sizes("llama", 2, 64, 4, 2, 128, 96, 32)).bfloat16()
    ids = torch.zeros(8, 32, dtype=torch.long)
    options = {"mode": "data+tensor", "mesh": (2, 2), "micro_batches": 2, "recompute": "full"}
    plan = shardwright.plan(model, (ids, ids.clone()), cluster="4xH100", compile=False, **options)
    output = run(
        f"{STEPS},architecture,kv_heads,ffn,vocab,gpu,recompute,precision\n"
        f"2,64,4,32,8,4,2,2,,2,{plan.step_time_s / 1.25},llama,2,128,96,H100,full,bf16\n"
        "2,64,4,32,8,4,2,2,,2,1,llama,2,128,96,H100,selective_op,bf16\n"
    )
    assert figure(output) == 25.0 and "line 3: recompute is selective_op" in output


def test_a_pick_is_measured_against_the_fastest_row_even_one_with_no_plan(run):
    rows = "2,64,4,32,8,2,2,1,1,4,3\n2,64,4,32,8,2,1,1,2,1,5\n2,64,4,32,8,2,2,1,1,3,2\n"
    assert figure(run(f"{STEPS}\n{rows}")) == 50.0


def test_a_kernel_row_gets_the_time_of_that_op_in_a_plan(run, monkeypatch):
    def forward(net, x):
        heads = net.layer(x).unflatten(-1, (16, 64)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum()

    model = Net(forward, layer=nn.Linear(512, 1024, False, "meta", torch.bfloat16))
    batch = torch.empty(8, 2048, 512, dtype=torch.bfloat16)
    ops = shardwright.plan(model, batch, cluster="H100", compile=False).program.ops
    linear_us, attention_us = (1.25e6 * op.forward_s for op in ops if op.is_major)
    monkeypatch.setattr(accuracy.accuracy_kernels, "_ALONE", {})
    assert figure(run(f"gpu,dtype,m,n,k,time_us\nH100,bf16,16384,1024,512,{linear_us}")) == 20.0
    columns = "gpu,dtype,batch,seq_len,heads,head_dim,causal,time_us"
    assert figure(run(f"{columns}\nH100,bf16,8,2048,16,64,1,{attention_us}")) == 20.0


@pytest.mark.parametrize(
    ("stages", "firsts"), [(2, [10]), (4, [5, 10, 15]), (8, [3, 5, 8, 10, 13, 15, 16])]
)
def test_stages_of_equal_weights_count_the_output_projection(stages, firsts):
    sizes = Sizes("llama", 16, 2048, 32, 32, 8192, 131072, 4096)  # that projection weighs 4 layers
    assert FRAMEWORKS["nanotron"].first_layers(sizes, stages) == firsts


def test_the_fit_finds_the_figures_that_made_the_times():
    sizes, runs = Sizes("llama", 2, 2048, 16, 16, 8192, 4096, 4096), []
    for degrees, count in ((1, 1, 1), 1), ((1, 1, 8), 8), ((2, 1, 2), 2):
        runs.append(Run("", "", sizes, "bf16", 8, "H100", 0, degrees, 1, count, "none", 1.0))
    truth = {name: 1.2 * FIGURES[name] for name in ("gpu.launch_s", "H100.sustained")}
    timed = [
        x._replace(measured_s=y.time_s) for x, y in zip(runs, predict(runs, truth, 1), strict=True)
    ]
    steps = StepFit(20 * list(zip(timed, predict(runs, {}, 1), strict=True)))
    assert steps.times_s(FIGURES) != pytest.approx(steps.measured_s, rel=0.05)
    for figures in FIGURES | truth, steps.fit():
        assert steps.times_s(figures) == pytest.approx(steps.measured_s, rel=0.03)


def test_the_fitted_range_holds_nine_runs_in_ten():
    outcomes = [
        (Exposure(1.0, stalls=n), 1 + at * (0.002 + n / 1e5))
        for n in (0, 1000)
        for at in range(100)
    ]
    figures = fit_range(outcomes, FIGURES)
    assert figures == pytest.approx({"error.step": 0.18, "error.stall_s": 0.9e-3}, rel=0.03)
    assert 180 <= sum(held(outcomes, figures)) <= 184
