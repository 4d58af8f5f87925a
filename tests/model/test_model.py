import math
import pickle

import pytest
import torch

import fsptorch as ft
from fsptorch.model.expression import Expression
from tests.catalogue import birth_death, telegraph


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2^3^2", 512),
        ("-x**2", -9),
        ("1/2 * x", 1.5),
        ("exp(log(x)) + sqrt(abs(-16))", 7),
        ("min(x, 5, 2) + max(x, 1e1)", 12),
        ("(1 < x <= 3) + (x == 4) - (x != 4)", 0),
        ("lambda * ln(E)", 2),
        ("007 + .5", 7.5),
    ],
)
def test_expression_values(text, value):
    scope = {"x": 3.0, "lambda": 2.0, "E": math.e}
    found = Expression(text)(lambda name: torch.tensor(scope[name], dtype=torch.float64))
    assert float(found) == pytest.approx(value)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').getcwd()",
        "x.real",
        "x[0]",
        "open(x)",
        "x if x else 1",
        "(x, x)",
        "x(*x)",
        "2 x",
        "(" * 500 + "x" + ")" * 500,
        "+".join("x" * 3000),
        "",
        "x // 2",
        "exp()",
        "min(x)",
    ],
    ids=lambda text: text[:30],
)
def test_only_arithmetic_is_read(text):
    with pytest.raises(ft.InputError):
        Expression(text)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"reactions": [" -> RNA; k", "RNA -> ; gg * RNA"]},
            'reaction 2, .* "gg". Did you mean "g"',
        ),
        ({"reactions": ["RNA; k"]}, 'expected one "->"'),
        ({"reactions": [" -> RNA"]}, "propensity"),
        ({"reactions": ["A <-> B; k"]}, "two reactions"),
        ({"reactions": [" -> 1.5 RNA; k"]}, "whole multiple"),
        ({"reactions": []}, "at least one reaction"),
        ({"parameters": {"k": math.nan, "g": 1}}, 'parameter "k" must be finite'),
        ({"parameters": {"k": "ten", "g": 1}}, 'parameter "k" must be a number'),
        ({"inputs": {"k": 0}}, "as parameter and as input"),
        ({"definitions": {"a": "b", "b": "a"}}, "circle"),
        ({"initial": {"rna": 1}}, 'Did you mean "RNA"'),
        ({"initial": {"RNA": -1}}, "whole numbers"),
        ({"initial": {"RNA": 0.5}}, "whole numbers"),
    ],
)
def test_a_bad_model_is_named(changes, message):
    with pytest.raises(ft.InputError, match=message):
        birth_death().replace(**changes)


@pytest.mark.parametrize(
    ("probability", "message"),
    [([1, 1], "add up to 2"), ([1.5, -0.5], "negative"), ([1], "2 counts")],
)
def test_a_start_that_is_no_distribution(probability, message):
    with pytest.raises(ft.InputError, match=message):
        ft.StateTable({"RNA": [0, 1]}, probability)


def test_repeated_reactants_add():
    schemes = "2 A -> B", "A + A -> B", "2*A -> B"
    assert [ft.Model([f"{s}; A"]).stoichiometry.tolist() for s in schemes] == [[[-2, 1]]] * 3


def test_a_model_is_immutable_and_pickles():
    model = telegraph()
    with pytest.raises(AttributeError):
        model.species = ()
    with pytest.raises(TypeError):
        model.parameters["k_on"] = 1
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)
