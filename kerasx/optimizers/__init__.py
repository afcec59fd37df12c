"""Wrappers that add to any Keras optimizer. They nest, in any order, and with loss scaling."""

from kerasx.optimizers.averaged import Averaged
from kerasx.optimizers.lookahead import Lookahead
from kerasx.optimizers.multipliers import LayerwiseDecay, RateMultipliers

__all__ = ["Averaged", "LayerwiseDecay", "Lookahead", "RateMultipliers"]
