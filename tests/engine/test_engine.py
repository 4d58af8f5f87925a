from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from scipy.special import ive
from scipy.stats import poisson

import fsptorch as ft
from fsptorch.engine import kernels
from fsptorch.engine.kernels import band, numba_recurrence
from fsptorch.engine.kernels.gram import by_definition, gram
from fsptorch.engine.kernels.recurrence import Recurrence
from fsptorch.engine.kernels.runs import Runs
from fsptorch.engine.march import March
from fsptorch.engine.operator import Operator, padded
from fsptorch.engine.threads import parallel_map
from fsptorch.engine.weights import series_weights
from tests.conftest import CARD


def signed(size, columns, matrices=2, seed=0, device="cpu"):
    """A random operator that is no generator, and its dense (matrix, column, row, row)."""
    random = np.random.default_rng(seed)
    row, column = random.integers(size, size=(2, 3 * size))
    table = np.zeros((matrices, 1 + len(row), padded(columns)))
    table[:, 1:, :columns] = random.normal(size=(matrices, len(row), columns))
    dense = np.zeros((size, size, matrices, padded(columns)))
    np.add.at(dense, (row, column), table[:, 1:].transpose(1, 0, 2))
    parts = [torch.tensor(a, device=device) for a in (row, column, 1 + np.arange(len(row)), table)]
    return Operator.from_entries(size, *parts), dense.transpose(2, 3, 0, 1)


def coupled(jets):
    """The block matrix that acts on the columns of z, stacked."""
    size = jets.shape[-1]
    block = np.kron(np.eye(len(jets)), jets[0])
    block[size:, :size] = jets[1:].reshape(-1, size)
    return block


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "integrator",
    [
        ft.Chebyshev(),
        ft.ShiftInvert(),
        ft.ShiftInvert("torch"),
        ft.Uniformization(),
        ft.Torchdiffeq(),
    ],
    ids=repr,
)
def test_a_matrix_that_is_no_generator(integrator, transposed):
    operator, dense = signed(12, 3)
    if transposed:
        operator, dense = operator.transpose(), dense.swapaxes(-1, -2)
    z = torch.from_numpy(np.random.default_rng(1).normal(size=(2, 12, 4)))
    times = np.array([[0, 0.3, 2.0], [0.1, 0.1, 1.0]])
    found = March(z.clone(), times, integrator, 1e-12).finish(operator, np.arange(2))
    for b, j in np.ndindex(times.shape):
        exact = expm(coupled(dense[b]) * times[b, j]) @ z[b].T.ravel().numpy()
        np.testing.assert_allclose(found[b, j].T.ravel(), exact, atol=1e-8 * np.abs(exact).max())


@pytest.mark.parametrize(
    ("name", "columns"),
    [*product(["torch", "numba", "triton"], [1, 2, 3, 8, 11]), ("runs", 1), ("unrolling", 8)],
)
def test_kernel_follows_the_recurrence(name, columns, monkeypatch):
    if name in ("runs", "unrolling"):
        monkeypatch.setattr(numba_recurrence, f"_WORTH_{name.upper()}", 0)
        name = "numba"
    device = torch.device(CARD if name == "triton" and pytest.importorskip("triton") else "cpu")
    operator, dense = signed(37, columns, device=device)
    random, width = np.random.default_rng(2), padded(columns)
    matrix, begin, last = np.array([1, 0, 1]), np.array([0, 2, 3, 6]), np.array([24, 6, 0])
    abc, weights = random.uniform(-0.5, 0.5, (3, 3)), random.normal(size=(6, 25))
    weights[0, 4:] = 0
    terms = random.normal(size=(3, 2, 37, width))
    arrays = abc, weights, terms, np.zeros((6, 37, width)), np.zeros((3, 25))
    factors, *rest = (torch.tensor(array, device=device) for array in arrays)
    job = Recurrence(operator, matrix, factors, begin, *rest)
    kernel = kernels.recurrence(name, device)
    kernel(job, np.array([0, 0, 0]), np.array([6, 0, 0]))
    kernel(job, np.array([6, 0, 0]), last)

    for m, (a, b, c) in enumerate(abc):
        current, previous = (term.T.ravel() for term in terms[m])
        owned = slice(begin[m], begin[m + 1])
        sums = np.zeros((begin[m + 1] - begin[m], 37 * width))
        for k in range(1, last[m] + 1):
            product = coupled(dense[matrix[m]]) @ current
            current, previous = a * product + b * current + c * previous, current
            sums += weights[owned, k, None] * current
            assert float(job.sizes[m, k]) == pytest.approx(np.abs(current).sum(), rel=1e-11)
        np.testing.assert_allclose(job.sums[owned].mT.flatten(1).cpu(), sums, rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(job.terms[m, 0].T.ravel().cpu(), current, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 400])
def test_runs_make_the_same_product_and_stay_within_their_blocks(size):
    row = np.arange(size).repeat(3)
    column = (row + np.tile([0, -1, 19], size) + row // 50) % size
    table = torch.from_numpy(np.random.default_rng(0).normal(size=(1, 6, 1)))
    table[:, 0] = 0
    operator = Operator.from_entries(size, *map(torch.tensor, (row, column, 1 + row % 5)), table)
    runs, z = Runs.of(operator), torch.arange(1.0, size + 1, dtype=torch.float64).view(1, -1, 1)
    blocks, values = runs.blocks(z), runs.values(table).ravel()
    starts, places = (
        each.astype(int)[:, None] + np.arange(8) for each in np.divmod(runs.packed, 2**32)
    )
    assert starts.min() >= 0
    found, owner = 0 * blocks, np.arange(blocks.shape[1]).repeat(np.diff(runs.begin))
    np.add.at(found[0], owner, values[places] * blocks.ravel()[starts])
    np.testing.assert_allclose(runs.rows(found, z), operator @ z, atol=1e-12)
    assert size < 400 or len(runs.slots) < len(runs.packed) / 2 < size / 3


@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 9, 20])
def test_a_band_is_solved_in_relative_terms(width):
    size, random = 45, np.random.default_rng(width)
    row, column = np.nonzero(np.abs(np.subtract(*np.indices((size, size)))) <= width)
    row, column = (each[row != column] for each in (row, column))
    rates = np.vstack([np.zeros(8), 10 ** random.uniform(-3, 2, (len(row), 8))])
    entries = map(torch.tensor, (row, column, 1 + np.arange(len(row))))
    pattern, wide = Operator.from_entries(size, *entries, torch.empty(0)), band.rounded(width)
    slots = band.slots_of(pattern.source.numpy(), pattern.slot.numpy(), wide)
    lower, upper = (np.empty((len(slots) * n, 8)) for n in (wide + 1, wide))
    x = np.zeros((size + 2 * wide, 8))
    x[wide] = 1
    band.factorise(slots, rates, lower, upper)
    band.solve(slots, lower, upper, x, band.ONE)
    for lane, found in zip(rates[1:].T, x[wide:-wide].T, strict=True):
        gains = np.zeros((size, size))
        gains[row, column] = lane
        np.testing.assert_allclose(
            found * (1 + gains.sum(0)), gains @ found + np.eye(size)[0], 1e-12
        )


@pytest.mark.parametrize("columns", [1, 4, 16])
def test_the_fused_gram_matrix_follows_its_definition(columns):
    random = np.random.default_rng(3)
    z = torch.from_numpy(random.normal(size=(3, 50, columns)))[:, 5:45]
    group = random.permutation(40) // 3
    found = gram(z, group, 0.7)
    assert found.all()
    torch.testing.assert_close(found, by_definition(z, group, 0.7))


@pytest.mark.parametrize("rho", [1e-6, 3.0, 400.0])
def test_series_weights_are_right_in_relative_terms(rho):
    k = np.arange(701)
    chebyshev, damped, uniform = series_weights(
        np.full(3, rho), np.array([1, 0.64, 0]), np.full(3, 700)
    )
    x = rho * 1.6 / 1.64
    exact = 2 * (k + 1) / x * ive(k + 1, x) * np.exp(x - rho) / 0.8**k
    np.testing.assert_allclose(damped, exact, rtol=1e-9, atol=1e-200)
    np.testing.assert_allclose(
        chebyshev, 2 * (k + 1) / rho * ive(k + 1, rho), rtol=1e-9, atol=1e-250
    )
    np.testing.assert_allclose(uniform, poisson.pmf(k, rho), rtol=1e-9, atol=1e-250)


def test_threads_that_share_one_members_rows_give_what_one_gives(threads, monkeypatch):
    operator, z = (
        signed(60, 4)[0],
        torch.from_numpy(np.random.default_rng(1).normal(size=(1, 60, 4))),
    )
    found, parts, in_step = [], [], numba_recurrence.in_step
    monkeypatch.setattr(numba_recurrence, "_TIME_PER_THREAD", 7)
    monkeypatch.setattr(numba_recurrence, "in_step", lambda *a: (parts.append(a[1]), in_step(*a)))
    for count in 1, 3:
        threads(count)
        march = March(z.clone(), np.array([[0.3, 2.0]]), ft.Chebyshev(), 1e-12)
        found.append(march.finish(operator, np.array([1])))
    assert set(parts) == {3}
    torch.testing.assert_close(*found, rtol=1e-12, atol=0)


def test_threads_keep_order_pass_on_errors_and_leave_torch_as_it_was(threads):
    threads(2)
    assert parallel_map(lambda n: (n, torch.get_num_threads()), [3, 1, 2]) == [
        (3, 1),
        (1, 1),
        (2, 1),
    ]
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda n: 1 / n, [1, 0, 2])
    assert torch.get_num_threads() == 2


def test_no_part_is_left_waiting_if_the_threads_cannot_all_start(monkeypatch):
    def second_fails(pool, work, part):
        if part == 2:
            raise KeyboardInterrupt
        return submit(pool, work, part)

    submit, turns = ThreadPoolExecutor.submit, []
    monkeypatch.setattr(ThreadPoolExecutor, "submit", second_fails)
    with pytest.raises(KeyboardInterrupt):
        numba_recurrence.in_step(lambda part, turn: turns.append(turn), 3, 5)
    assert turns == [0]
