import numpy as np
import pytest
import torch

import fsptorch as ft
from fsptorch.information.uncertainty import covariance, unlearnable

FREE = ["a", "b", "c"]


def test_criteria_follow_their_definitions():
    root = np.random.default_rng(0).normal(size=(5, 3, 4))
    f = root @ root.swapaxes(1, 2)
    inverse = np.linalg.inv(f)
    np.testing.assert_allclose(ft.D()(f), np.linalg.det(f))
    np.testing.assert_allclose(ft.E()(f), np.linalg.eigvalsh(f)[:, 0])
    np.testing.assert_allclose(ft.A()(f), -np.trace(inverse, axis1=1, axis2=2))
    np.testing.assert_allclose(ft.Ds("b")(f, FREE), 1 / inverse[:, 1, 1])
    np.testing.assert_allclose(ft.Ds(["c", "a"])(f, FREE), 1 / np.linalg.det(inverse[:, ::2, ::2]))
    np.testing.assert_allclose(ft.Ds(FREE)(f, FREE), np.linalg.det(f))


def test_a_optimality_prefers_balance():
    assert ft.A()(np.diag([10.0, 10])) > ft.A()(np.diag([100, 0.01]))


def test_badly_matched_units_are_not_singular():
    f = np.array([[1e14, 0.5e3], [0.5e3, 1e-8]])
    assert float(ft.E()(f)) == pytest.approx(0.75e-8, rel=1e-6)
    assert float(ft.D()(f)) == pytest.approx(0.75e6, rel=1e-6)


def test_a_singular_matrix_is_worthless_but_for_what_it_does_tell():
    f = np.array([[1.0, -1, 0], [-1, 1, 0], [0, 0, 4]])
    assert [float(c(f, FREE)) for c in (ft.D(), ft.E(), ft.A(), ft.Ds("a"))] == [0, 0, -np.inf, 0]
    assert float(ft.Ds("c")(f, FREE)) == pytest.approx(4)
    assert covariance(torch.from_numpy(f)).diagonal().tolist() == [
        np.inf,
        np.inf,
        pytest.approx(0.25),
    ]


@pytest.mark.parametrize("criterion", [ft.D(), ft.A(), ft.E(), ft.Ds("b")], ids=repr)
def test_gradients(criterion):
    root = torch.from_numpy(np.random.default_rng(1).normal(size=(3, 5))).requires_grad_()
    assert torch.autograd.gradcheck(lambda r: criterion(r @ r.T, FREE), root)


def test_averages_and_their_errors():
    merit = torch.tensor([1.0, 2, 4, 8, 16], dtype=torch.float64).log()
    assert float(ft.D().score(merit)) == pytest.approx(np.log(4))
    assert float(ft.D().error(merit)) == pytest.approx(np.log(2) * np.sqrt(2.5 / 5))
    assert float(ft.D(average="mean").score(merit)) == pytest.approx(6.2)
    assert float(ft.D(average=0.25).score(merit)) == pytest.approx(np.log(2))
    with pytest.raises(ft.InputError, match="quantile"):
        ft.E(average="median")


@pytest.mark.parametrize(
    ("learnable", "sentences"),
    [
        ([[1, 0, 0], [0, 1, 0], [0, 0, 1]], []),
        ([[1, -1, 0], [0, 0, 1]], ["a and b cannot be told apart: only a / b can be learned."]),
        ([[2, 2, -4]], ["a, b and c cannot be told apart: only a * b / c^2 can be learned."]),
        (
            [[1, 0, 0], [0, 1, 0]],
            ["c cannot be learned: small changes in it do not affect what is measured."],
        ),
    ],
)
def test_what_cannot_be_learned_is_named(learnable, sentences):
    rows = torch.tensor(learnable, dtype=torch.float64)
    assert unlearnable((rows.T @ rows)[None], FREE) == sentences
