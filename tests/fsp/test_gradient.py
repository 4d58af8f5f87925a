from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck

import fsptorch as ft
from fsptorch.engine import adjoint
from tests.catalogue import birth_death

INTEGRATORS = [
    ft.Automatic(),
    ft.Chebyshev(),
    ft.Uniformization(),
    ft.ShiftInvert(),
    ft.Torchdiffeq(),
]
GENE = ft.Model(
    ["off -> on; a * u * off", "on -> off; on", " -> X; k * on / (1 + (X / 3)^n)", "X -> ; X"],
    {"a": 1, "k": 2, "n": 2},
    inputs={"u": 0.3},
    initial={"off": 1},
)


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def check(function, *inputs):
    assert gradcheck(
        function,
        inputs,
        eps=1e-3,
        atol=1e-6,
        rtol=1e-4,
        fast_mode=False,
        check_undefined_grad=False,
    )


def check_with(integrator, function, *inputs):
    """Differences by torchdiffeq are slow, so it is held to the default, which has its own."""
    if integrator != ft.Torchdiffeq():
        return check(partial(function, integrator), *inputs)
    found, exact = (
        torch.autograd.grad(function(i, *inputs), inputs, materialize_grads=True)
        for i in (integrator, ft.Automatic())
    )
    return torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-7)


def scalar(verb, model, experiment, theta=None, **options):
    """One number that depends on all of the result, so that one adjoint pass checks it."""
    if verb == "solve":
        solution = ft.solve(model, experiment, theta, **options)
        return (solution.variance("X") + solution.marginal("X")[..., 1].sin()).square().sum()
    fim = ft.fisher(model, experiment, theta, free=["k", "n"], **options)
    return (fim + torch.eye(2)).logdet().sum()


@pytest.mark.parametrize("integrator", INTEGRATORS, ids=repr)
@pytest.mark.parametrize("verb", ["solve", "fisher"])
def test_each_kind_of_variable_with_each_integrator(verb, integrator):
    def function(integrator, theta, level, switch, times, cells):
        steps = ft.Steps([(0, level), (switch, 0.1)])
        experiment = ft.Experiment(times, cells, ["X"], {"u": steps})
        values = {"a": theta[0], "n": theta[1]}
        return scalar(verb, GENE, experiment, values, method=ft.FSP(1e-7, integrator))

    inputs = leaf(1.2, 1.7), leaf(2.0), leaf(0.6), leaf(1.0, 0.4), leaf(3.0, 5.0)
    check_with(integrator, function, *inputs)


@pytest.mark.parametrize("integrator", [INTEGRATORS[0], *INTEGRATORS[3:]], ids=repr)
def test_varying_rates(integrator):
    def function(integrator, k, x):
        experiment = ft.Experiment([x[2]], 1, ["X"], {"u": ft.Decaying([(x[0], 2)], x[1])})
        return scalar("solve", GENE, experiment, {"k": k}, method=ft.FSP(integrator=integrator))

    check_with(integrator, function, leaf(2.0), leaf(0.2, 0.5, 0.6))


@pytest.mark.parametrize("verb", ["solve", "fisher"])
@pytest.mark.parametrize(
    "signal",
    [
        lambda x: ft.Ramp([(x[0], 1), (0.7, x[1]), (x[2], 0.5)]),
        lambda x: ft.Pulses(x[0], x[1] / 10, x[2] / 2, 2, x[1]),
        lambda x: ft.Steps([(-x[0], x[1])]),
        lambda x: lambda t: x[1] * (t - x[0]).clamp(min=0) + (t > x[2]),
    ],
    ids=["ramp", "pulses", "before zero", "function"],
)
def test_signals(verb, signal):
    check(
        lambda x: scalar(verb, GENE, ft.Experiment([1.5], 5, ["X"], {"u": signal(x)})),
        leaf(0.3, 2.0, 1.1),
    )


@pytest.mark.parametrize("verb", ["solve", "fisher"])
@pytest.mark.parametrize(
    "changes",
    [
        {"initial": ft.Stationary({"off": 1})},
        {"reactions": [" -> geometric(n / 4) X; k * a * u", "X -> ; X"], "initial": {}},
        {"reactions": [" -> X; a + max(0, k * t - n)", "X -> ; u * X"], "initial": ft.Stationary()},
        {"reactions": [" -> X; k * Y", "X -> ; X"], "odes": {"Y": "a * u - n * Y"}, "initial": {}},
        {
            "reactions": [
                "A -> B; 1e4 * a * A",
                "B -> A; 1e4 * n * B",
                " -> X; k * u * B",
                "X -> ; X",
            ],
            "initial": {"A": 1},
        },
    ],
    ids=["stationary", "bursts", "kink", "odes", "stiff"],
)
def test_kinds_of_model_in_a_batch(verb, changes):
    def function(a, n, switch):
        experiment = ft.Experiment([0.3, 1.4], 5, ["X"], {"u": ft.Steps([(switch, 1)])})
        theta = {"a": a * torch.tensor([1, 1.5]), "n": n}
        # Differences of a stiff solve are noisy at the default tolerance.
        method = ft.FSP(1e-8 if "1e4" in str(changes) else 1e-6)
        return scalar(verb, GENE.replace(**changes), experiment, theta, method=method)

    check(function, leaf(1.2), leaf(1.7), leaf(0.5))


@pytest.mark.parametrize("as_input", [True, False])
def test_the_derivative_at_a_switch(as_input, route):
    s = leaf(2.0)
    model = ft.Model([" -> X; 5 * u * (t < s)", "X -> ; 0.4 * X"], {"s": 99}, inputs={"u": 1})
    experiment = ft.Experiment([3], inputs={"u": ft.Steps([(s, 0)])} if as_input else {})
    ft.solve(model, experiment, {} if as_input else {"s": s}).mean("X").sum().backward()
    assert float(s.grad) == pytest.approx(5 * np.exp(-0.4), rel=1e-6)


@pytest.mark.parametrize("method", [ft.FSP(), ft.Gaussian()], ids=repr)
@pytest.mark.parametrize("least", [1.0, 1e-13])
def test_a_parameter_of_little_effect_has_its_true_gradient(least, method, route):
    model = ft.Model([" -> X; k + c * exp(-t)", "X -> ; g * X"], {"k": 4, "c": 1, "g": 2})
    times, c, g = np.array([2.0, 0.5, 2.0]), leaf(least, 3.0), leaf(2.0)
    found = ft.solve(model, ft.Experiment(times), {"c": c, "g": g}, method=method)
    found.variance("X").sum().backward()
    fading = np.exp(-times) - np.exp(-2 * times)
    late = times * np.exp(-2 * times)
    in_g = 2 * (2 * late + np.expm1(-2 * times)) + (3 + least) * (late - fading)
    np.testing.assert_allclose([*c.grad, *g.grad], [*[fading.sum()] * 2, in_g.sum()], rtol=1e-5)


@pytest.mark.parametrize("initial", [{}, {"X": 5}, ft.Stationary()], ids=repr)
@pytest.mark.parametrize("share", [1, 1 - 1e-12])
def test_a_rate_that_a_parameter_takes_to_zero_gives_no_silent_zero(share, initial, route):
    reactions = [" -> A; 10 * p", " -> X; 10 * (1 - p)", "A -> ; A", "X -> ; X"]
    model = ft.Model(reactions, {"p": 1}, initial=initial)
    mean = ft.solve(model, ft.Experiment([3]), {"p": leaf(share)}).mean("X")
    with pytest.raises(ft.ModelError, match="would allow new counts"):
        mean.backward()


def test_a_loss_without_a_slope_is_named():
    p = ft.solve(birth_death(), ft.Experiment([0, 1]), {"k": leaf(10.0)}).marginal("RNA")
    with pytest.raises(ft.InputError, match="no finite slope"):
        p.sqrt().sum().backward()


def test_a_solution_has_a_gradient_through_an_event():
    model, k = birth_death().replace(events={1: {"RNA": "0"}}), leaf(10.0)
    ft.solve(model, ft.Experiment([3]), {"k": k}).mean("RNA").backward()
    assert float(k.grad) == pytest.approx(-np.expm1(-2), rel=1e-6)


def test_a_module_as_a_propensity_trains():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Softplus()).double()
    model = ft.Model([" -> X; net(X)", "X -> ; X"], functions={"net": net})
    truth = ft.solve(ft.Model([" -> X; log(1 + exp(3 - X / 2))", "X -> ; X"]), ft.Experiment([2]))
    optimiser = torch.optim.LBFGS(net.parameters(), max_iter=40, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        p = ft.solve(model, ft.Experiment([2])).marginal("X")[:, :5]
        loss = 100 * (p - truth.marginal("X")[:, :5]).square().sum()
        loss.backward()
        return loss

    optimiser.step(closure)
    assert [net[0].weight.item(), net[0].bias.item()] == pytest.approx([-0.5, 3], abs=1e-2)


def test_an_experiment_follows_its_tensors():
    time = leaf(1.0)
    experiment = ft.Experiment(time)
    with torch.no_grad():
        time += 1
    mean = ft.solve(birth_death(), experiment).mean("RNA")
    mean.backward()
    assert [mean.item(), time.grad.item()] == pytest.approx(
        [10 - 10 / np.e**2, 10 / np.e**2], rel=1e-5
    )


def test_designs_that_coincide_keep_their_own_gradients():
    times = leaf(1.0, 1.0)
    fims = ft.fisher(birth_death(), [ft.Experiment([t], 1, ["RNA"]) for t in times], free=["k"])
    (fims[0] + 3 * fims[1]).sum().backward()
    np.testing.assert_allclose(times.grad, np.array([10, 30]) / np.e, rtol=1e-5)


def test_checkpoints_do_not_grow_with_the_steps():
    alive, most, order = set(), 0, []

    class State:
        def __init__(self, at):
            self.at = at
            alive.add(id(self))

        def __del__(self):
            alive.discard(id(self))

    def pull(item, state):
        nonlocal most
        most = max(most, len(alive))
        order.append((item, state.at))

    adjoint.in_reverse(range(4000), State(0), lambda _, state: State(state.at + 1), pull)
    assert order == [(i, i) for i in reversed(range(4000))]
    assert most < 64


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_is_not_supported_raises_and_is_never_zero():
    k, experiment = leaf(2.0), ft.Experiment([1], 1, ["RNA"])

    def mean(k):
        return ft.solve(birth_death(), experiment, {"k": k}).mean("RNA").sum()

    (slope,) = torch.autograd.grad(mean(k) + k**3, k, create_graph=True)
    with pytest.raises(ft.InputError, match="second derivatives"):
        slope.backward()
    with pytest.raises(ft.InputError, match="reverse mode"):
        torch.func.jvp(mean, (k.detach(),), (torch.ones_like(k),))
    with pytest.raises(ft.ModelError, match="would allow new counts"):
        mean(k * 0).backward()
    delayed = birth_death().replace(reactions=[" -> RNA; 3 * (t > k / 4)", "RNA -> ; g * RNA"])
    with pytest.raises(ft.InputError, match="jumps at a time"):
        ft.fisher(delayed, experiment, {"k": k}).sum().backward()


def test_functions_that_hold_tensors():
    model = ft.Model([" -> X; u", "X -> ; X"], inputs={"u": 0})

    def mean(function, model=model):
        return ft.solve(model, ft.Experiment([2], inputs={"u": function})).mean("X").sum()

    a = leaf(0.5)
    b = a.exp()
    mean(lambda t: a + b + 0 * t).backward()
    assert float(a.grad) == pytest.approx((1 + np.exp(0.5)) * -np.expm1(-2), rel=1e-6)

    levels, total = torch.ones(2, dtype=torch.float64, requires_grad=True), 0
    for i in range(2):
        total += mean(lambda t: levels[i] + 0 * t)  # noqa: B023
    with pytest.raises(ft.InputError, match="changed since the solve"):
        total.backward()
    relay = ft.Model([" -> X; Y", "X -> ; X"], inputs={"u": 0}, odes={"Y": "u - Y"})
    with pytest.raises(ft.InputError, match="time at which a function jumps"):
        mean(lambda t: 1.0 * (t > a), relay).backward()
