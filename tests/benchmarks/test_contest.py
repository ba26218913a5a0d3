"""The contest command on generated files, against brute force by the contest's own rules."""

import gzip
import itertools
import json
import random
import sys

import pytest

from benchmarks import contest

FORBIDDEN = 10**18


def generated(seed):
    rng = random.Random(seed)
    counts = [rng.randint(2, 3) for _ in range(6)]
    pairs = [rng.sample(range(6), 2) for _ in range(12)]

    def costs(count):
        return [FORBIDDEN if rng.random() < 0.05 else rng.randrange(100) for _ in range(count)]

    nodes = {
        "intervals": [sorted(rng.choices(range(8), k=2)) for _ in counts],
        "costs": [costs(count) for count in counts],
        "usages": [[rng.randrange(100) for _ in range(count)] for count in counts],
    }
    edges = {"nodes": pairs, "costs": [costs(counts[a] * counts[b]) for a, b in pairs]}
    problem = {"name": "made [up]", "nodes": nodes, "edges": edges}
    lowest = min(peak(problem, choices) for choices in assignments(problem))
    return problem | {"usage_limit": lowest + 20}


def assignments(problem):
    return itertools.product(*(range(len(costs)) for costs in problem["nodes"]["costs"]))


def peak(problem, choices):
    nodes = list(
        zip(problem["nodes"]["intervals"], problem["nodes"]["usages"], choices, strict=True)
    )
    return max(
        sum(usages[choice] for (start, end), usages, choice in nodes if start <= time < end)
        for time in range(8)
    )


def cost(problem, choices):
    costs, edges = problem["nodes"]["costs"], problem["edges"]
    return sum(own[choice] for own, choice in zip(costs, choices, strict=True)) + sum(
        table[choices[a] * len(costs[b]) + choices[b]]
        for (a, b), table in zip(edges["nodes"], edges["costs"], strict=True)
    )


@pytest.fixture
def answer(tmp_path, monkeypatch, capsys):
    def run(content, *flags):
        path = tmp_path / "problem"
        path.write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["contest", str(path), "--time-limit", "1e6", *flags])
        contest.main()
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


@pytest.mark.parametrize("flags", [[], ["--plain-ilp"]])
@pytest.mark.parametrize("seed", range(4))
def test_prints_the_optimum_of_a_plain_or_gzipped_file(answer, seed, flags):
    problem = generated(seed)
    text = json.dumps({"problem": problem}, indent=seed or None).encode()
    choices = answer(gzip.compress(text) if seed % 2 else text, *flags)
    fitting = [c for c in assignments(problem) if peak(problem, c) <= problem["usage_limit"]]
    assert tuple(choices) in fitting
    assert cost(problem, choices) == min(cost(problem, each) for each in fitting)


def test_takes_a_forbidden_choice_if_nothing_else_fits(answer):
    nodes = {"intervals": [[0, 1]], "costs": [[1, FORBIDDEN]], "usages": [[9, 5]]}
    problem = {"nodes": nodes, "edges": {"nodes": [], "costs": []}, "usage_limit": 5}
    assert answer(json.dumps({"problem": problem}).encode()) == [1]
    with pytest.raises(SystemExit, match="no choices that fit"):
        answer(json.dumps({"problem": problem | {"usage_limit": 4}}).encode())


@pytest.mark.parametrize("content", [b"", b"[1, 2]", b'{"problem": {}}', b"\x1f\x8b cut short"])
def test_a_file_that_is_no_problem_is_refused(answer, content):
    with pytest.raises(SystemExit, match="can't read a contest problem"):
        answer(content)
