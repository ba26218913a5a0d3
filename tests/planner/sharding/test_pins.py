import pytest
import torch
import torch.nn.functional as F
from one_process import Net, assert_trains_alike
from small_models import Watch, classifier, floats, rows
from torch import nn

import shardwright
from costmodel.layout import slices
from shardwright import ShardwrightError


def consumed(plan, name):
    """The slices of each tensor that an op takes."""
    program = plan.program
    return tuple(
        slices(len(program.by_name[end.op].outputs[end.output].shape), end.layout, program.mesh)
        for end in program.by_name[name].inputs
    )


def planned(model=None, **options):
    return shardwright.plan(model or classifier(), rows(), cluster="8xH100", **options)


@pytest.mark.parametrize("key", ["a", "a:linear#1", "[a]", "a:lin*"])
@pytest.mark.parametrize(
    "strategy", [((8, 1), (1, 1), (1,)), ((2, 2), (2, 2), (2,)), ((1, 1), (2, 1), (2,))]
)
def test_a_pin_by_module_or_op_name_is_kept(key, strategy):
    assert consumed(planned(pins={key: strategy}), "a:linear#1") == strategy


def test_a_pin_holds_for_a_narrow_input_beside_a_wide_weight():
    strategy = ((2, 2), (2, 2), (2,))
    x, y = rows()
    options = {"cluster": "8xH100", "pins": {"b": strategy}, "precision": "bf16"}
    plan = shardwright.plan(classifier().float(), (x.float(), y), **options)
    assert consumed(plan, "b:linear#1") == strategy


def test_a_pipeline_takes_micro_batches_that_are_large_enough_for_its_pins():
    strategy = ((4, 1), (1, 1), (1,))
    assert consumed(planned(pins={"a": strategy}, stages=2), "a:linear#1") == strategy


@pytest.mark.parametrize("stages", [1, 2])
def test_the_search_finds_the_only_count_of_micro_batches_that_fits_a_pin(stages):
    layers = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(16, 16), nn.Tanh())))
    model = Net(lambda net, x: net.layers(x).square().mean(), layers=layers)
    strategy, count = ((4, 1, 1), (1, 1), (1,)), 5  # which an unpinned search passes over
    options = {"pins": {"layers.[0246]": strategy}, "cluster": f"{4 * stages}xH100"}
    options |= {"stages": stages, "recompute": "none", "offload": False}
    batch = torch.empty(20, 4096, 16)
    lean = shardwright.plan(model, batch, micro_batches=count, **options)
    memory = int(1.05 * lean.summary()["peak_memory_bytes"])
    plan = shardwright.plan(model, batch, memory=memory, **options)
    assert plan.program.micro_batches == count
    assert consumed(plan, "layers.0:linear#1") == strategy


def test_a_glob_pins_every_block_and_a_name_only_its_own():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16, bias=False)) for _ in range(4)))
    model = Net(lambda net, x, y: F.cross_entropy(net.layers(x), y), layers=layers).double()
    columns, whole = ((1, 1), (8, 1)), ((1, 1), (1, 1))
    plan = planned(model, pins={"layers.[013].0": columns, "layers.2.0": whole})
    found = [consumed(plan, f"layers.{index}.0:linear#1") for index in range(4)]
    assert found == [columns, columns, whole, columns]


def test_pins_get_the_coarsest_mesh_that_expresses_them():
    assert planned(pins={"a": ((8, 1), (1, 1), (1,))}).summary()["mesh"] == [8]
    assert sorted(planned(pins={"a": ((4, 1), (2, 1), (2,))}).summary()["mesh"]) == [2, 4]


def test_input_splits_set_how_each_input_enters():
    program = planned(input_splits=((2, 4), (2,))).program
    entering = [program.by_name[f":input.{index}"].outputs[0] for index in range(2)]
    assert [slices(len(x.shape), x.layout, program.mesh) for x in entering] == [(2, 4), (2,)]


def test_shard_is_a_plain_call_outside_capture():
    x = floats(3, 3)
    assert torch.equal(shardwright.shard(torch.matmul, ((8, 1), (1, 1)))(x, x), x @ x)


@pytest.mark.parametrize("alltoall", [True, False])
def test_ranks_really_run_the_pinned_splits(ranks, alltoall):
    def forward(net, x):
        hidden = shardwright.shard(torch.matmul, ((1, 1), (1, 4)))(x, net.w)
        return net.second(hidden).square().mean()

    def work():
        torch.manual_seed(0)
        model = Net(forward, w=nn.Parameter(floats(5, 28)), second=nn.Linear(28, 11, bias=False))
        batches, pins = [(floats(12, 5),)] * 2, {"second": ((4, 1), (1, 1))}
        parallel = assert_trains_alike(model, batches, pins=pins, alltoall=alltoall)
        with Watch() as watch:
            parallel.forward_backward(batches[0])
        assert {(12, 7), (3, 11)} <= watch.shapes
        assert (12, 11) not in watch.shapes
        assert bool(watch.count("all_to_all")) == alltoall

    ranks(4).run(work)


SCATTERED = {"inputs": ((2, 2), (2, 2), (2,)), "outputs": ((4, 2),)}


def collectives_into(plan, name):
    steps = plan.program.by_name[name].inputs[0].reshards
    return [(call.kind, call.time_s > 0) for step in steps for call in step.collectives()]


@pytest.mark.parametrize(
    ("key", "output", "kinds"),
    [
        ("a", (4, 2), ["reduce_scatter", "all_gather"]),
        ("a:*linear*", (2, 4), ["reduce_scatter", "all_gather"]),
        ("a:linear#1", (2, 2), ["all_reduce", "all_reduce"]),
    ],
)
def test_a_matmuls_output_may_be_pinned_to_another_split(tmp_path, key, output, kinds):
    planned(pins={key: SCATTERED | {"outputs": (output,)}}).save(tmp_path / "plan.json")
    plan, name = shardwright.Plan.load(tmp_path / "plan.json"), "a:reshard_linear#1"
    assert consumed(plan, "a:linear#1") == SCATTERED["inputs"]
    assert consumed(plan, name) == (output,)
    assert collectives_into(plan, name) == [(kind, True) for kind in kinds]
    assert name in str(plan)


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "recompute": "full"}])
def test_ranks_really_scatter_a_pinned_output_at_any_batch_size(ranks, options):
    def forward(net, x):
        pin = {"inputs": ((2, 2), (2, 1)), "outputs": ((4, 1),)}
        hidden = shardwright.shard(torch.matmul, pin)(x, net.w)
        return shardwright.shard(torch.tanh, ((4, 1),))(hidden).square().mean()

    def work():
        torch.manual_seed(0)
        model = Net(forward, w=nn.Parameter(floats(6, 7)))
        batches = [(floats(16, 6),), (floats(24, 6),)]
        parallel = assert_trains_alike(model, batches, **options)
        for (x,) in batches if not options else ():
            with Watch() as watch:
                parallel.evaluate((x,))
            assert (len(x) // 2, 7) in watch.shapes and watch.count("reduce_scatter") == 1

    ranks(4).run(work)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"c": ((1, 1),)}, "pin 'c' matches no module"),
        ({"a:linear#2": ((1, 1),)}, "matches no op. Did you mean 'a:linear#1'"),
        ({"a": ((8, 1),)}, "pin 'a' has 1 tuples for the 3 input tensors"),
        ({"a": ((8,), (1, 1), (1,))}, r"pin 'a' gives \(8,\).*Give 2 counts"),
        ({"a": ((3, 1), (1, 1), (1,))}, r"(?s)pin 'a'.*doesn't divide.*1, 2, 4, 8"),
        ({"a": ((1, 2), (1, 4), (1,))}, "pin 'a' contradicts itself"),
        ({"a": ((4, 1), (4, 1), (4,))}, "pin 'a'.*needs 16 devices"),
        (
            {"a": ((2, 1), (1, 1), (1,)), "a:linear#1": ((4, 1), (1, 1), (1,))},
            "pin 'a:linear#1' contradicts pin 'a'",
        ),
        ({"a": SCATTERED | {"inputs": ((2, 2), (2, 1), (2,))}}, "pin 'a' contradicts itself"),
        ({"a": SCATTERED | {"outputs": ((4, 4),)}}, "pin 'a'.*needs 16 devices"),
        (
            {"a": SCATTERED, "a:linear#1": {"outputs": ((2, 4),)}},
            "pin 'a:linear#1' contradicts pin 'a'",
        ),
        ({"a": (8, 1)}, r"a single tensor is \(\(8, 1\),\)"),
        ({"a": {"output": ((8, 1),)}}, "Use 'inputs', 'outputs' or 'device'"),
        ({"a": {"device": "cuda"}}, "Use 'cpu'"),
    ],
)
def test_a_pin_that_cannot_hold_is_refused_with_its_key_and_the_reason(pins, message):
    with pytest.raises(ShardwrightError, match=message):
        planned(pins=pins)


def test_a_pin_that_the_fixed_mesh_cannot_express_is_refused():
    with pytest.raises(ShardwrightError, match=r"pin 'a' can't hold on mesh \(8,\)"):
        planned(pins={"a": ((4, 1), (2, 1), (2,))}, mesh=(8,))


def test_a_bad_pin_in_code_is_refused_with_its_line():
    model = classifier(lambda net, h: shardwright.shard(torch.tanh, ((3, 1),))(h))
    with pytest.raises(ShardwrightError, match=r"shard\(tanh\) at .*test_pins.py:\d+"):
        planned(model)
