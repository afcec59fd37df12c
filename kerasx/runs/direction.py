"""Which way a metric is better, as `mode="auto"` tells it."""

import re
from collections.abc import Iterable

import keras

from kerasx._keras import models


def _words(*patterns: str) -> re.Pattern[str]:
    """Matches whole words in a name that starts and ends with an underscore."""
    return re.compile(f"(?<=_)(?:{'|'.join(' '.join(patterns).split())})(?=_)")


_LOWER = (
    "loss error err mae mape mse msle rmse crossentropy perplexity distance divergence nll logloss"
)
_HIGHER = "acc accuracy auc precision recall f1 fbeta iou r2 likelihood loglikelihood similarity"
_KNOWN = _words(_LOWER, _HIGHER)
_NLL = _words("neg(ative|ated)?_?((log|mean|average|avg|marginal|partial)_?)*lik(elihood)?")
_NEGATION = _words("neg(ative|ated)?(log)? minus inv inverse inverted reciprocal")
# After a metric's name, these make it another quantity.
_DERIVED = _words(
    "drop gap std stdev stddev var variance deviation spread range diff difference delta change",
    "gain improvement increase decrease reduction degradation ratio scale weight",
)


def of_run(name: str, model: keras.Model, callbacks: Iterable[object]) -> bool | None:
    """As `is_better_when_higher`, unless a callback that monitors `name` was given a `mode`."""
    for callback in callbacks:
        monitor, mode = (getattr(callback, key, None) for key in ("monitor", "mode"))
        is_same = str(monitor).removeprefix("val_") == name.removeprefix("val_")
        if is_same and str(mode) in ("min", "max"):
            return str(mode) == "max"
    return is_better_when_higher(name, model)


def is_better_when_higher(name: str, model: keras.Model | None) -> bool | None:
    """Whether the logged value `name` should rise, or None if that would be a guess."""
    metric = None if model is None else _metric_behind(name, model)
    words = _plain(name, model)
    if metric is not None:
        # A stock metric is right whatever it is called. A subclass may have turned its base around.
        is_stock = type(metric).__module__.startswith("keras.")
        others = words.removesuffix(f"{metric.name.lower()}_") if is_stock else words
        if not _NEGATION.search(others):
            return models.is_better_when_higher(metric)
    words = _NLL.sub("nll", words)
    # A loss may be named after anything, as `negative_sampling_loss` is.
    last = re.search("_[^_]*(_log)?_loss_$", words)
    if _NEGATION.search(last[0] if last else words):
        return None
    words = _words("at").split(words)[0]  # `error_at_recall` is an error
    known = list(_KNOWN.finditer(words))
    if not known or _DERIVED.search(words, known[-1].end()):
        return None
    return known[-1][0] in _HIGHER.split()


def _metric_behind(name: str, model: keras.Model) -> keras.Metric | None:
    """The metric with the longest name that ends `name`, among those that have a direction."""
    # The compiled metrics are listed as one, which holds them all.
    metrics = [m for held in model.metrics for m in (*getattr(held, "metrics", ()), held)]
    found = [
        metric
        for metric in metrics
        if f"_{name}".endswith(f"_{metric.name}")
        and models.is_better_when_higher(metric) is not None
    ]
    return max(found, key=lambda metric: len(metric.name), default=None)


def _plain(name: str, model: keras.Model | None) -> str:
    """`name` between underscores, less the name of an output, which says nothing of direction."""
    words = f"_{name.lower().removeprefix('val_')}_"
    for output in sorted(_output_names(model), key=len, reverse=True):
        rest = re.sub(f"_{re.escape(output.lower())}_(?=.)", "_", words, count=1)
        if rest != words:
            return rest
    return words


def _output_names(model: keras.Model | None) -> list[str]:
    """The names that Keras may put before a metric's. With one output it puts none."""
    found = [getattr(model, name, None) for name in ("output", "loss")]
    groups = [
        getattr(model, "output_names", None) or (),
        *(d for d in found if isinstance(d, dict)),
    ]
    return [str(name) for names in groups if len(names) > 1 for name in names]
