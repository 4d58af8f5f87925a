import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import fsptorch as ft
from fsptorch.engine.march import March
from tests.catalogue import CATALOGUE, birth_death, fim_error, telegraph
from tests.conftest import CARD, ROOT
from tests.device_checks import FEATURES
from tests.pretend_card import PretendCard, on_card

PORTABLE = ft.FSP(integrator=ft.Automatic(kernel="torch"))
RNA = ft.Experiment([2, 9], 10, ["RNA"])


@pytest.fixture
def card(monkeypatch):
    with PretendCard(monkeypatch) as mode:
        yield mode


def test_the_pretend_card_catches_stray_tensors(card):
    there = torch.ones(3, device="cuda")
    for mistake in lambda: there + torch.ones(3), there.numpy, lambda: torch.ones(3)[there.long()]:
        with pytest.raises((RuntimeError, TypeError), match="on the card"):
            mistake()


@pytest.mark.parametrize("name", FEATURES)
def test_no_tensor_strays_to_the_host(name, monkeypatch):
    expected = FEATURES[name]("cpu", "auto")
    with PretendCard(monkeypatch):
        found = FEATURES[name]("cuda", "torch")
    assert on_card(found)
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=1e-6)


@pytest.mark.parametrize("name", FEATURES)
def test_no_tensor_strays_to_the_default_device(name, threads):
    threads(1)  # Other threads would not see the default.
    expected = FEATURES[name]("cpu", "auto")
    with torch.device("meta"):
        found = FEATURES[name]("cpu", "auto")
    torch.testing.assert_close(found, expected)


def test_calls_follow_their_tensors(card):
    k = torch.tensor([1.0, 2.0], device="cuda")
    assert on_card(ft.fisher(birth_death(), RNA, {"k": k, "g": torch.ones(2)}, method=PORTABLE))
    assert not on_card(ft.fisher(birth_death(), RNA, {"k": k}, device="cpu"))
    for belief in k, torch.distributions.LogNormal(k[0], k[0]):
        assert on_card(
            ft.rank(birth_death(), RNA, {"k": belief}, samples=2, method=PORTABLE).scores
        )


def test_the_host_does_not_wait_for_each_term(card):
    method = ft.FSP(integrator=ft.Uniformization(kernel="torch"))
    solution = ft.solve(birth_death(), ft.Experiment([60]), method=method, device="cuda")
    assert card.waits < solution.effort.products / 20


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "is not available"), ("gpu", "must be"), ("mps", "must be")]
)
def test_an_absent_device_is_named(device, message):
    with pytest.raises(ft.InputError, match=message):
        ft.solve(birth_death(), RNA, device=device)


def test_a_whole_solve_with_the_triton_kernel():
    pytest.importorskip("triton")
    method = ft.FSP(integrator=ft.Chebyshev(kernel="triton"))
    assert max(CATALOGUE["dimers"].errors(method, device=CARD)) < 1


def test_the_triton_kernel_compiles_for_sm_90_in_float64():
    pytest.importorskip("triton")
    code = """if True:
        import triton
        from triton.backends.compiler import GPUTarget
        from fsptorch.engine.kernels.triton_recurrence import term

        kinds = ["*i32"] * 2 + ["*fp64"] * 6 + ["*i64"] * 2 + ["i32"] * 6 + ["constexpr"] * 5
        for shape in (3, 3, 1, 1, 512), (5, 5, 8, 8, 64), (4, 301, 24, 32, 4):
            constants = dict(zip(term.arg_names[-5:], shape))
            source = triton.compiler.ASTSource(term, dict(zip(term.arg_names, kinds)), constants)
            print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])
    """
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(".target sm_90") == 3
    assert "fma.rn.f64" in done.stdout
    assert ".f32" not in done.stdout and "atom." not in done.stdout


@pytest.mark.parametrize("samples", [1, 40])
def test_batches_are_cut_to_the_memory_and_the_answer_stays(samples, monkeypatch, threads):
    threads(1)
    model = ft.Model([" -> A; k * u", "A -> B; A", "B -> ; B"], {"k": 1}, inputs={"u": 1})
    levels = np.linspace(1, 12, 40 // samples)
    designs = [ft.Experiment([1, 2, 3, 4], 1, ["B"], {"u": 13 - level}) for level in levels]
    theta, held, attempt = {"k": np.linspace(1, 0.1, samples)}, [], March.attempt

    def watched(march, *arguments):
        result = attempt(march, *arguments)
        held.append(result.z.nbytes)
        return result

    monkeypatch.setattr(March, "attempt", watched)
    whole = ft.fisher(model, designs, theta)
    assert max(held) > 1e6
    held.clear()
    cut = ft.fisher(model, designs, theta, method=ft.FSP(memory=4e6))
    assert max(held) < 1e6
    assert max(map(fim_error, cut.flatten(0, 1), whole.flatten(0, 1))) < 1e-5


def test_a_result_past_the_limit_is_refused():
    with pytest.raises(ft.LimitError, match="Use fewer samples"):
        ft.fisher(telegraph(), [RNA] * 1000, {"k_r": torch.ones(10**5)})


def test_the_gpu_check_rehearses_on_the_cpu():
    command, environment = (
        [ROOT / "scripts/gpu-check", "--device", "cpu"],
        {"PYTHON": sys.executable},
    )
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("reached") == len(CATALOGUE) + len(FEATURES) + 3
