"""The fourteen methods. A new binary method is one record here."""

from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.methods import distribution_weights
from synergy_cli.methods.base import Axiom, BinaryMethod, GradientMethod, Method, PathIntegral

PAPER = "Lundstrom and Razaviyayn, Distributing Synergy Functions (ICML 2023)"
"""Equation numbers are those of PMLR 202, pp. 23005-23032."""
HESSIANS = "Janizek, Sturmfels and Lee, Explaining Explanations (2021)"
FAITH = "Tsai, Yeh and Ravikumar, Faith-Shap (2023)"
GRABISCH = "Grabisch and Roubens, An axiomatic approach to the concept of interaction (1999)"

ALL_AXIOMS = frozenset(Axiom)
COMPLETE_AND_PURE = frozenset({Axiom.COMPLETENESS, Axiom.BASELINE_TEST})

SYNERGY = BinaryMethod(
    name="synergy",
    summary="Each set's own synergy. Larger synergies are left in the residual.",
    citation=PAPER,
    axioms=frozenset({Axiom.BASELINE_TEST, Axiom.INTERACTION_DISTRIBUTION}),
    cost="nᵏ",
    share=distribution_weights.compute_synergy_weight,
    shapiq_index="Moebius",
)
SHAPLEY = BinaryMethod(
    name="shapley",
    summary="Splits each synergy equally among its features.",
    citation="Shapley, A value for n-person games (1953)",
    axioms=ALL_AXIOMS,
    fixed_order=1,
    share=distribution_weights.compute_shapley_taylor_weight,
    shapiq_index="SV",
)
SHAPLEY_TAYLOR = BinaryMethod(
    name="shapley-taylor",
    summary="Keeps small synergies whole, and splits larger ones equally among their sets of size k.",
    citation="Sundararajan, Dhamdhere and Agarwal, The Shapley Taylor Interaction Index (2020)",
    axioms=ALL_AXIOMS,
    share=distribution_weights.compute_shapley_taylor_weight,
    shapiq_index="STII",
)
RECURSIVE_SHAPLEY = BinaryMethod(
    name="recursive-shapley",
    summary="Shapley applied k times to its own result. Even small synergies are spread over subsets.",
    citation=f"{PAPER}, eq. 9 and 22",
    axioms=frozenset({Axiom.COMPLETENESS}),
    share=distribution_weights.compute_recursive_shapley_weight,
)
AUGMENTED_RECURSIVE_SHAPLEY = BinaryMethod(
    name="augmented-recursive-shapley",
    summary="Keeps small synergies whole, and spreads larger ones as recursive-shapley does.",
    citation=f"{PAPER}, eq. 29 and 30",
    axioms=COMPLETE_AND_PURE,
    share=distribution_weights.augment_weight(distribution_weights.compute_recursive_shapley_weight),
)

_RECORDS: list[Method] = [
    SYNERGY,
    SHAPLEY,
    SHAPLEY_TAYLOR,
    RECURSIVE_SHAPLEY,
    AUGMENTED_RECURSIVE_SHAPLEY,
    BinaryMethod(
        name="faith-shap",
        summary="The polynomial of order k that fits all coalitions best, under Shapley's weights.",
        citation=FAITH,
        axioms=COMPLETE_AND_PURE,
        share=distribution_weights.augment_weight(distribution_weights.compute_faith_shap_weight),
        shapiq_index="FSII",
    ),
    BinaryMethod(
        name="shapley-interaction",
        summary="Each set's Shapley value as one merged player. Synergies are counted more than once.",
        citation=GRABISCH,
        axioms=frozenset(),
        share=distribution_weights.compute_shapley_interaction_weight,
        shapiq_index="SII",
    ),
    BinaryMethod(
        name="k-sii",
        summary="shapley-interaction at size k, with smaller sets corrected so that all add up.",
        citation="Bordt and von Luxburg, From Shapley Values to Generalized Additive Models and back (2023)",
        axioms=COMPLETE_AND_PURE,
        share=distribution_weights.compute_k_sii_weight,
        shapiq_index="k-SII",
    ),
    BinaryMethod(
        name="banzhaf",
        summary="Each set's joint effect, averaged over all coalitions of the other features.",
        citation=GRABISCH,
        axioms=frozenset(),
        share=distribution_weights.compute_banzhaf_weight,
        shapiq_index="BII",
    ),
    BinaryMethod(
        name="faith-banzhaf",
        summary="The polynomial of order k that fits all coalitions best, weighting them equally.",
        citation=FAITH,
        axioms=frozenset({Axiom.BASELINE_TEST}),
        share=distribution_weights.augment_weight(distribution_weights.compute_faith_banzhaf_weight),
        shapiq_index="FBII",
    ),
    GradientMethod(
        name="integrated-gradients",
        summary="Splits each monomial among its features in proportion to their powers.",
        citation="Sundararajan, Taly and Yan, Axiomatic Attribution for Deep Networks (2017)",
        axioms=ALL_AXIOMS,
        fixed_order=1,
        cost="1 path",
        share=distribution_weights.compute_integrated_hessian_weight,
        binary_counterpart=SHAPLEY,
        integral=PathIntegral.HESSIAN,
    ),
    GradientMethod(
        name="integrated-hessian",
        summary="integrated-gradients applied k times to its own result.",
        citation=f"{HESSIANS}; any order: {PAPER}, eq. 12, 31 and 35",
        axioms=frozenset({Axiom.COMPLETENESS}),
        cost="nᵏ⁻¹ paths",
        share=distribution_weights.compute_integrated_hessian_weight,
        binary_counterpart=RECURSIVE_SHAPLEY,
        integral=PathIntegral.HESSIAN,
    ),
    GradientMethod(
        name="augmented-integrated-hessian",
        summary="Keeps small synergies whole, and spreads larger ones as integrated-hessian does.",
        citation=f"{PAPER}, eq. 13 and 40",
        axioms=COMPLETE_AND_PURE,
        cost="nᵏ paths",
        share=distribution_weights.augment_monomial_weight(distribution_weights.compute_integrated_hessian_weight),
        binary_counterpart=AUGMENTED_RECURSIVE_SHAPLEY,
        integral=PathIntegral.HESSIAN_REMAINDER,
    ),
    GradientMethod(
        name="sum-of-powers",
        summary="Keeps small synergies whole, and gives larger ones to sets of size k by their powers.",
        citation=f"{PAPER}, eq. 14, 41 and 42",
        axioms=ALL_AXIOMS,
        cost="2ⁿ paths",
        share=distribution_weights.augment_monomial_weight(distribution_weights.compute_sum_of_powers_weight),
        binary_counterpart=SHAPLEY_TAYLOR,
        integral=PathIntegral.COALITION_GRADIENTS,
    ),
]

METHODS = {method.name: method for method in _RECORDS}


def find_method(name: str) -> Method:
    normalized = name.lower().replace("_", "-")
    if normalized not in METHODS:
        raise SynergyError(format_unknown_name("method", normalized, METHODS))
    return METHODS[normalized]
