import pytest

from benchmarks import framework_picks

COLUMNS = (
    "model,architecture,layers,hidden,heads,ffn,vocab,seq_len,global_batch,micro_batch,gpu,gpus,"
    "recompute,precision,dp,tp,pp,step_time_s"
)
JOB = "tiny,llama,1,256,4,512,512,2048,64,1,H100,2,none,bf16"


@pytest.mark.slow
def test_a_pick_is_ranked_by_the_best_run_of_its_degrees(tmp_path, capsys):
    runs = [f"{JOB},{run}" for run in ("2,1,1,4.0", "2,1,1,3.0", "1,2,1,2.0")]
    (file := tmp_path / "runs.csv").write_text("\n".join([COLUMNS, *runs]))
    assert framework_picks.main([str(file), "--as-run"]) == 0
    assert "| tiny | 2 | 2 | 1, 2, 1 | 2, 1, 1 | 2 | 50% |" in capsys.readouterr().out
