"""One weight for each training feature (section 2.5). The paper only cites its method.

This reconstruction minimizes ½|w - 1|² + C Σ ξ over w ≥ 0, under the constraints of equation 5.
A distance is linear in w, so the dual has one variable for each triplet, between 0 and C.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize

from i2cdml._utils.jit import jit_compile
from i2cdml._utils.parallel import map_parallel
from i2cdml.learning.distance import average_costs
from i2cdml.learning.objective import Triplets
from i2cdml.search.matching import Matches


def learn_weights(
    matches: Matches, costs: NDArray, triplets: Triplets, penalty: float = 2.0, max_steps: int = 30
) -> NDArray:
    """Return the weights, shape (n,), by L-BFGS-B on the dual.

    Distances are in units of the mean positive distance, and C is `penalty` times the margin
    times the mean number of features per image. So one `penalty` suits bags of any size and scale.
    """
    starts, sizes, mask = matches.queries.starts, matches.queries.sizes, triplets.negative_mask
    if matches.shortlist is not None:
        mask = mask & matches.shortlist
    if not mask.any():
        return np.ones(len(matches.database))
    distance_scale = triplets.bank.compute_mean_positive(average_costs(matches, costs))
    triplets = replace(triplets, class_bias=triplets.class_bias / distance_scale)
    dual_scale = triplets.margin * sizes.mean()

    def compute_primal(dual: NDArray) -> NDArray:
        multipliers = np.zeros(mask.shape)
        multipliers[mask] = dual_scale * dual
        coefficients = triplets.compute_coefficients(multipliers).T
        coefficients = np.ascontiguousarray(-coefficients / (distance_scale * sizes))
        weights = np.ones(len(matches.database))

        def scatter_class(label: int) -> None:  # classes have disjoint features, so no data race
            indices = matches.indices[label]
            _scatter_costs(costs[label], indices, starts, coefficients[label], weights)

        map_parallel(scatter_class, range(len(costs)))
        return weights.clip(min=0, out=weights)

    def compute_negative_dual(dual: NDArray) -> tuple[float, NDArray]:
        weights = compute_primal(dual)
        distances = average_costs(matches, costs, weights) / distance_scale
        regularizer = np.einsum("i,i", weights, weights) - len(weights)
        gradient = -triplets.compute_violations(distances)[mask] / triplets.margin
        return regularizer / (2 * dual_scale * triplets.margin) - dual.sum(), gradient

    upper_bounds = (penalty * triplets.anchor_weights[:, None] * mask)[mask]
    result = minimize(
        compute_negative_dual,
        np.zeros_like(upper_bounds),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(0, upper_bounds),
        options={"maxiter": max_steps, "maxcor": 5},
    )
    return compute_primal(result.x)


@jit_compile(fastmath={"reassoc", "contract"})
def _scatter_costs(
    costs: NDArray, indices: NDArray, starts: NDArray, coefficients: NDArray, out: NDArray
) -> None:
    """np.add.at(out, indices, costs * np.repeat(coefficients, np.diff(starts)))"""
    for i in np.flatnonzero(coefficients):
        for j in range(starts[i], starts[i + 1]):
            out[indices[j]] += coefficients[i] * costs[j]
