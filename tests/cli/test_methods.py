from fractions import Fraction

import pytest

from synergy_cli.methods.registry import METHODS
from tests.support.command import synergy


def test_catalog_lists_every_method_with_its_citation():
    result = synergy("methods")
    assert result.code == 0
    for method in METHODS.values():
        assert all(text in result.out for text in (method.name, method.summary, method.citation))
    records = {record["name"]: record for record in synergy("methods", format="json").json}
    assert list(records) == list(METHODS)
    assert records["shapley-taylor"]["twin"] == "sum-of-powers"
    assert records["sum-of-powers"]["twin"] == "shapley-taylor"
    assert [*records["faith-banzhaf"]["axioms"].values()] == [False, True, False]


def test_synergy_distribution_weights():
    [record] = synergy("methods", "faith-shap", size=3, format="json").json["synergies"]
    assert [(share["set_size"], share["sets"], share["fraction"]) for share in record["shares"]] == [
        (1, 3, "-1/6"),
        (2, 3, "1/2"),
    ]
    assert record["total"]["value"] == 1
    assert synergy("methods", "shapley-taylor", size=5, order=3).out.split()[-5:] == ["5", "0", "0", "1/10", "1"]


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("integrated-gradients", ["100/101", "1/101"]),
        ("integrated-hessian", ["10000/10201", "1/10201", "200/10201"]),
        ("sum-of-powers", ["0", "0", "1"]),
        ("shapley", ["1/2", "1/2"]),
    ],
)
def test_monomial_distribution_weights(name, shares):
    record = synergy("methods", name, monomial="x₁¹⁰⁰x₂", format="json").json["monomial"]
    assert [share["fraction"] for share in record["shares"]] == shares
    assert [share["value"] for share in record["shares"]] == [float(Fraction(share)) for share in shares]
    assert shares[0] in synergy("methods", name, monomial="100,1").out


@pytest.mark.parametrize("name", METHODS)
def test_each_method_is_displayed_at_the_maximum_order_and_size(name):
    assert name in synergy("methods", name).out
    assert synergy("methods", name, order=12, size=1000, monomial="999999,1,2", format="json").code == 0


def test_usage_errors():
    assert synergy("methods", "shapely").assert_usage_error("Did you mean 'shapley'")
    assert synergy("methods", size=3).assert_usage_error("Name the method")
    assert synergy("methods", "banzhaf", monomial="a+b").assert_usage_error("not a monomial")
    assert synergy("methods", "banzhaf", monomial=",".join("1" * 500), order=3).assert_usage_error("5,000 sets")
    assert synergy("methods", "banzhaf", order=0).code == 2
