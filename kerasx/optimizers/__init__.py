"""Optimizers that Keras lacks, and wrappers that add to any optimizer and nest in any order.

All of them take schedules, work with the callbacks that change the learning rate, save to `.keras`
files and resume exactly. These rules hold for the wrappers:

- A wrapper shares the hyperparameters of what it wraps. `wrapper.weight_decay` reads and sets the
  outermost attribute of that name. The `optimizer` of a GAN or an ensemble holds several
  optimizers: it reads a hyperparameter from the first, and sets it on all.
- A new value takes effect in the next `fit`. To change one during training, use
  `kerasx.callbacks.Anneal`.
- Under `mixed_float16`, `model.optimizer` is Keras's loss scaler. Keep a reference to the wrapper
  to call its methods.
- `AdaptiveClipping`, `PercentileClipping`, `Cautious` and `SkipNonFinite` derive from
  `GradientTreatment`, and follow its rules.
"""

from kerasx.optimizers.adabelief import AdaBelief
from kerasx.optimizers.averaged import Averaged
from kerasx.optimizers.cautious import Cautious
from kerasx.optimizers.clipping import AdaptiveClipping, PercentileClipping
from kerasx.optimizers.decays import DecayMultipliers
from kerasx.optimizers.lars import LARS
from kerasx.optimizers.layerwise import LayerwiseDecay
from kerasx.optimizers.lazy_adam import LazyAdam
from kerasx.optimizers.lookahead import Lookahead
from kerasx.optimizers.muon import Muon
from kerasx.optimizers.novograd import NovoGrad
from kerasx.optimizers.prodigy import Prodigy
from kerasx.optimizers.radam import RAdam
from kerasx.optimizers.rates import RateMultipliers
from kerasx.optimizers.sam import SAM
from kerasx.optimizers.skipping import SkipNonFinite
from kerasx.optimizers.soap import SOAP
from kerasx.optimizers.treatment import GradientTreatment
from kerasx.optimizers.yogi import Yogi

__all__ = [
    "LARS",
    "SAM",
    "SOAP",
    "AdaBelief",
    "AdaptiveClipping",
    "Averaged",
    "Cautious",
    "DecayMultipliers",
    "GradientTreatment",
    "LayerwiseDecay",
    "LazyAdam",
    "Lookahead",
    "Muon",
    "NovoGrad",
    "PercentileClipping",
    "Prodigy",
    "RAdam",
    "RateMultipliers",
    "SkipNonFinite",
    "Yogi",
]
