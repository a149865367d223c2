"""Decision rules for calibrated probabilities: from costs, with a guarantee, or for the best F1."""

from adacal_jax.decisions.costs import from_costs
from adacal_jax.decisions.fitting import fit
from adacal_jax.decisions.rule import Rule

__all__ = ["Rule", "fit", "from_costs"]
