"""A rule that orthogonalises gives what its function gives when it is called on each matrix."""

import pickle

import pytest
import torch

import reference
from fused_optim import FusedAdamW, FusedMuon, State, orthogonalize, rule, sum_over_parameters
from harness import MODES, assert_same, clones, no_waiting, parameters, random, step_together
from matrix_rules import CONVERGING, LAYOUTS, RULES, ByMatrix, Muon, Rows, lopsided

pytestmark = [pytest.mark.compiler, pytest.mark.cublas]


def groups_of(layouts, device, dtype=torch.float32):
    return [
        {"params": [torch.nn.Parameter(arrange(lopsided(shape, device, dtype)))], **keys}
        for shape, arrange, keys in layouts
    ]


def assert_follows_its_function(name, device, dtype=torch.float32, error=0.01, **options):
    cls, function, states, takes = RULES[name]
    optimizer = cls(groups := groups_of(filter(takes, LAYOUTS), device, dtype), **options)
    params = [group["params"][0] for group in groups]
    twins = [ByMatrix(function, states, group) for group in groups]
    starts = [twin.weights.clone() for twin in twins]
    for _ in range(3):
        for param, twin in zip(params, twins, strict=True):
            param.grad = torch.empty_like(param).copy_(lopsided(param.shape, device, dtype))
            twin.step(param.grad)
        optimizer.step()
    for param, twin, start in zip(params, twins, starts, strict=True):
        ours = optimizer.master_weight(param).float()
        for got, want, old in zip(*map(twin.matrices, (ours, twin.weights, start)), strict=True):
            assert (got - want).norm() <= error * (want - old).norm(), param.shape


@pytest.mark.parametrize("name", RULES)
def test_each_matrix_is_updated_as_a_parameter_of_its_own(device, name):
    assert_follows_its_function(name, device)


@pytest.mark.parametrize("name", ["rows", "columns"])
def test_offloaded(offloading, compute, name):
    options = {"offload": {"compute": compute}, **MODES["master"][1]}
    assert_follows_its_function(name, offloading, torch.bfloat16, **options)


def test_with_8_bit_state(device):
    assert_follows_its_function("rows", device, error=0.15, state_dtype="int8")


@pytest.mark.parametrize(("splits", "suffix"), [([64, 32], "q8v1"), ([63, 33], "bf16v1")])
def test_matrices_that_would_share_a_block_get_bfloat16_state(device, splits, suffix):
    (param,) = parameters(device, shapes=[(96, 50)])
    step_together(
        optimizer := Rows([{"params": [param], "split_sizes": splits}], state_dtype="int8")
    )
    assert f"mean_{suffix}" in optimizer.state[param]


def test_muon_as_a_rule_is_the_built_in_one(device):
    params = parameters(device, shapes=[(128, 320), (40, 7), (6, 5, 3, 3)])
    traced, built_in = Muon(params, lr=0.1), FusedMuon(clones(params), lr=0.1, weight_decay=0.0)
    starts = clones(params)
    step_together(traced, built_in, steps=2)
    for ours, theirs, start in zip(params, built_in.param_groups[0]["params"], starts, strict=True):
        assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()
    assert traced.cost_report() == built_in.cost_report()


def test_the_rounds_can_be_hyperparameters(device):
    (param,) = parameters(device, shapes=[(8, 12)])
    optimizer = Muon([param], lr=1.0, ns_coefficients=[1.5, -0.5, 0.0], momentum=0.0)
    for steps in (0, 2):
        optimizer.param_groups[0]["ns_steps"], before = steps, param.detach().clone()
        step_together(optimizer)
        expected = reference.orthogonalized(param.grad, [(1.5, -0.5, 0.0)] * steps)
        assert (before - param - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(ValueError, match="ns_steps"):
        Muon([param], ns_steps=2.5)


def test_a_hyperparameter_may_be_a_schedule_of_coefficients(device):
    @rule()
    def Scheduled(p, g, *, count=3, schedule="polar_express"):
        return p - orthogonalize(g, count, schedule)

    schedules = ["polar_express", [(1.5, -0.5, 0.0), (2.0, -1.0, 0.0), CONVERGING], CONVERGING]
    params = [torch.zeros(8, 12, device=device, requires_grad=True) for _ in schedules]
    groups = [{"params": [p], "schedule": each} for p, each in zip(params, schedules, strict=True)]
    step_together(Scheduled(groups))
    for param, schedule in zip(params, schedules, strict=True):
        torch.testing.assert_close(param.detach(), -orthogonalize(param.grad, 3, schedule))


def test_the_other_groups_get_adamw(device):
    matrix, *others = parameters(device, shapes=[(8, 12), (8,), (30, 4)])
    optimizer = Rows([{"params": [matrix]}, {"params": others, "use_muon": False}], lr=0.02)
    adamw = FusedAdamW(twins := clones(others), 1e-3, (0.9, 0.95), weight_decay=0.0)
    for _ in range(2):
        step_together(optimizer)
        for param, twin in zip(others, twins, strict=True):
            twin.grad = param.grad
        adamw.step()
    assert_same(others, twins)
    assert optimizer.state[others[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    step_together(optimizer, copied := pickle.loads(pickle.dumps(optimizer)))
    assert_same(copied, optimizer)


def test_a_rule_may_take_the_other_shapes_itself(device):
    @rule(state={"size": State(shape="scalar")})
    def Mixed(p, g, size, *, lr=0.5):
        size = size + g.norm()
        return p - lr * (orthogonalize(g, 2, CONVERGING) if p.ndim == 2 else g) / size, size

    params = parameters(device, shapes=[(8, 12), (8,), (), (3, 4, 5)])
    optimizer, starts = Mixed(params), clones(params)
    step_together(optimizer)
    for param, start in zip(params, starts, strict=True):
        grad = orthogonalize(param.grad, 2, CONVERGING) if param.ndim == 2 else param.grad
        torch.testing.assert_close(param, start - 0.5 * grad / param.grad.norm())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["rows", "columns"])
def test_a_step_never_waits_and_a_graph_replays_it(name):
    cls, _, _, takes = RULES[name]
    made = []
    for _ in range(2):
        torch.manual_seed(0)
        made.append(cls(groups_of(filter(takes, LAYOUTS), "cuda"), max_grad_norm=1.0))
    step_together(*made)
    with no_waiting():
        made[0].step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        made[1].step()
    graph.replay()
    assert_same(*made)


def twice(p, g):
    return p - orthogonalize(orthogonalize(g))


def with_a_total(p, g):
    return p - orthogonalize(g) / sum_over_parameters(g.norm())


def of_rows(p, g):
    return p - orthogonalize(g.sum(-1, keepdim=True))


def with_computed_rounds(p, g, *, steps=2):
    return p - orthogonalize(g, steps + 1)


def with_rounds_by_branch(p, g, *, more=False):
    return p - orthogonalize(g, 6 if more else 5)


def with_text_for_a_number(p, g, *, rate="fast"):
    return p - rate * orthogonalize(g)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (with_text_for_a_number, "default of `rate`"),
        (twice, "twice"),
        (with_a_total, "sum_over_parameters"),
        (of_rows, "parameter's shape"),
        (with_computed_rounds, "computed arguments"),
        (with_rounds_by_branch, "two sets of arguments"),
    ],
)
def test_what_a_rule_cannot_do(function, message):
    with pytest.raises(TypeError, match=message):
        rule()(function)


@pytest.mark.parametrize(
    ("name", "shape", "keys", "message"),
    [
        ("rows", (8,), {}, "use_muon=False"),
        ("rows", (3, 4, 5), {}, "two ways"),
        ("rows", (8, 4), {"split_sizes": [4, 3]}, "add up to 7"),
        ("rows", (8, 4), {"ns_steps": 3}, "can only do ns_steps=4"),
        ("rows", (8, 4), {"beta2": 0.9}, "can only do beta2=None"),
        ("rows", (8, 4), {"algorithm": "normuon"}, "cannot be followed"),
        ("rows", (8, 4), {"cautious_wd": True}, "can only do cautious_weight_decay=False"),
        ("columns", (8, 4), {"split_sizes": [4, 4]}, "a number for each column"),
        ("columns", (8, 4, 3, 3), {}, "a number for each column"),
    ],
)
def test_groups_that_a_rule_refuses(name, shape, keys, message):
    with pytest.raises(ValueError, match=message):
        RULES[name].cls([{"params": parameters(shapes=[shape]), **keys}])


@pytest.mark.parametrize(
    ("name", "arrange", "message"),
    [("rows", lambda x: x.T.contiguous().T, "contiguous"), ("columns", torch.clone, "column")],
)
def test_a_split_that_cannot_be_followed_changes_nothing(device, name, arrange, message):
    optimizer = RULES[name].cls([param := torch.nn.Parameter(arrange(random((8, 4), device)))])
    step_together(optimizer)
    optimizer.param_groups[0]["split_sizes"], before = [5, 3], param.detach().clone()
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert torch.equal(param, before)
    assert optimizer.state[param]["step"] == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_called_on_tensors(device, dtype):
    stack = lopsided((3, 40, 24), device, dtype).mT
    given = stack.clone()
    result = orthogonalize(stack, coefficients=[CONVERGING] * 6)
    assert (result.dtype, result.device, torch.equal(stack, given)) == (dtype, stack.device, True)
    for got, matrix in zip(result, stack, strict=True):
        expected = reference.orthogonalized(matrix.double(), [CONVERGING] * 6)
        assert (got - expected).norm() < 0.02 * expected.norm()
    assert orthogonalize(torch.empty(0, 4, device=device)).shape == (0, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(4),), "real matrices"),
        ((torch.ones(4, 4, dtype=torch.int32),), "real matrices"),
        ((torch.ones(4, 4, requires_grad=True),), "detach"),
        ((torch.ones(4, 4), -1), "ns_steps"),
        ((torch.ones(4, 4), 5, "quintic"), "ns_coefficients"),
    ],
)
def test_tensors_and_arguments_that_are_refused(arguments, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        orthogonalize(*arguments)
