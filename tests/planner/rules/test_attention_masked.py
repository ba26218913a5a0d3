"""The kernels of attention under a mask formula, against dense masks in plain PyTorch."""

import functools
from unittest import mock

import pytest
import torch
from harness.masks import CASES, dense_attention, operands
from one_process import assert_close
from torch.nn.attention import flex_attention
from torch.nn.attention.flex_attention import create_block_mask

from planner.rules.kernels import attention_flex, attention_masked
from planner.rules.kernels.attention_flex import block_mask
from planner.rules.kernels.attention_masked import masked_attention
from planner.rules.kernels.attention_masks import (
    CAUSAL,
    TILE,
    density,
    tile_intervals,
    with_positions,
)

LENGTH = 5 * TILE + 7


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("has_sinks", "cap"), [pytest.param(False, None, marks=pytest.mark.slow), (True, 3.0)]
)
def test_the_blockwise_kernel_gives_dense_attention_and_its_gradients(name, has_sinks, cap):
    formula, vectors, dense = CASES[name](LENGTH)
    *given, sinks = operands(LENGTH, 4)
    sinks, tracked = (sinks, [*given, sinks]) if has_sinks else (None, given)
    found = masked_attention(*given, formula, vectors, sinks, 0.4, cap)
    expected = dense_attention(*given, dense, sinks, 0.4, cap)
    assert_close(found, expected)
    seed = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(x, tracked, seed) for x in (found, expected)))


@pytest.mark.parametrize("name", CASES)
def test_flex_attention_is_given_the_tiles_and_the_mask_that_torch_would_find(name):
    formula, vectors, dense = CASES[name](LENGTH)
    ours = block_mask(formula, with_positions(vectors, torch.arange(LENGTH), LENGTH), 2, TILE)
    dense = dense.expand(2, 1, -1, -1)
    mask_mods = ours.mask_mod, lambda b, h, i, j: dense[b, 0, i, j]
    own, theirs = (create_block_mask(x, 2, 1, LENGTH, LENGTH, "cpu") for x in mask_mods)
    b, i, j = torch.meshgrid(*map(torch.arange, (2, LENGTH, LENGTH)), indexing="ij")
    assert torch.equal(ours.mask_mod(b, 0, i, j), dense[:, 0])

    def flags(mask, prefix):
        counts, indices = (getattr(mask, f"{prefix}_{x}") for x in ("num_blocks", "indices"))
        listed = torch.arange(indices.shape[-1]) < counts[..., None]
        return torch.zeros_like(listed).scatter(-1, indices.long(), listed)

    for side in "kv", "q":
        full, true_full = (flags(mask, f"full_{side}") for mask in (ours, theirs))
        assert torch.equal(flags(own, side), flags(theirs, side))
        assert not (full & ~true_full).any() and not (full & flags(ours, side)).any()
        needed, computed = flags(theirs, side) | true_full, flags(ours, side) | full
        assert not (needed & ~computed).any() and computed.sum() <= needed.sum() + 2


@pytest.mark.parametrize(
    ("queries", "keys", "checks"), [(512, 512, False), (512, 384, True), (128, 512, True)]
)
def test_flex_attention_checks_bounds_where_a_large_tile_overhangs(
    monkeypatch, queries, keys, checks
):
    monkeypatch.setattr(attention_flex, "flex_attention", kernel := mock.MagicMock())
    query, key = (torch.empty(1, 1, length, 16) for length in (queries, keys))
    vectors = with_positions([], torch.arange(queries), keys)
    attention_flex.flex(query, key, key, vectors, CAUSAL, 1.0, None, 2 * TILE)
    assert (kernel.call_args.kwargs["kernel_options"].get("IS_DIVISIBLE") is False) == checks


@pytest.fixture
def _flex_on_cpu(monkeypatch):
    monkeypatch.setattr(attention_masked, "_runs_flex", lambda *_: True)
    monkeypatch.setattr(attention_flex, "_compiled", {})
    monkeypatch.setattr(attention_flex, "_first_sizes", {})


def assert_equals_dense(name, length):
    formula, vectors, dense = CASES[name](length)
    *given, sinks = tracked = operands(length, 16, torch.float32)
    found = masked_attention(*given, formula, vectors, sinks, 0.2, 3.0)
    expected = dense_attention(*given, dense, sinks, 0.2, 3.0)
    assert_close(found, expected, 1e-5)
    seed = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(x, tracked, seed) for x in (found, expected)), 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:flex attention can't")
def test_the_gpus_code_is_traced_twice_for_all_lengths(monkeypatch, _flex_on_cpu):
    """It runs on torch's reference kernels, which torch otherwise denies a CPU's backward."""
    graphs, options = [], flex_attention._apply_kernel_options

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    with_logsumexp = lambda *args: {**options(*args), "OUTPUT_LOGSUMEXP": True}  # noqa: E731
    monkeypatch.setattr(flex_attention, "_apply_kernel_options", with_logsumexp)
    for length in 130, 150, 270, 130:
        assert_equals_dense("left padding", length)
    assert len(graphs) == 2


def test_where_flex_attention_fails_to_compile_the_blockwise_kernel_runs(monkeypatch, _flex_on_cpu):
    def broken(*_):
        raise RuntimeError("no Triton")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    with pytest.warns(UserWarning, match="can't be compiled.*no Triton") as caught:
        for _ in range(2):
            assert_equals_dense("window", 20)
    assert len(caught) == 1


def test_a_window_is_priced_by_its_band_and_a_triangle_by_its_half():
    def of(name, length):
        formula, vectors, _ = CASES[name](length, is_dense=False)
        every = with_positions(vectors, torch.arange(length), length)
        return density(formula, [tile_intervals(vector, TILE) for vector in every])

    length = 2**20
    assert of("causal", length)[:2] == pytest.approx((0.5, 1.0), rel=0.01)
    assert of("window", length) == pytest.approx((2 * TILE / length, 0.0, 0.5), rel=0.01)
