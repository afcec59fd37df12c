"""Optimizers that Keras lacks, and wrappers that add to any optimizer and nest in any order."""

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
