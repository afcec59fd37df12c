"""Callbacks that work together, in any order, on any compiled Keras model.

The rules below hold for all of them. `kerasx.fit` describes the training loop that they run in.

**Monitoring a metric**

- `mode="auto"` asks the metric object whether higher is better. Failing that, it goes by the last
  word that it recognizes in the name, such as `loss` or `accuracy`. A negative log-likelihood is
  minimized. For other negations such as `neg_mse`, derived values such as `accuracy_drop`, and
  unknown names, an error asks you for `mode`.
- A misspelled metric raises an error at the first epoch that should have logged it.
- The best weights are those at the end of the best epoch. A training metric is a mean over an epoch
  in which the weights change, so only a validation metric describes them exactly.
- Best weights of more than 16 MB are kept in a temporary file, in the folder that `TMPDIR` names.

**The learning rate**

- The epoch's logs hold `learning_rate`, the rate of the epoch's last update. With several
  optimizers, they also hold `learning_rate_NAME` for each.
- A reduction, such as that of `ReduceLROnPlateau`, stays in the optimizer after `fit`, and is saved
  in `.keras` files. A number is multiplied, and a schedule is wrapped in one of kerasx's. To undo
  it, assign `optimizer.learning_rate`. `.weights.h5` files and `BackupAndRestore` hold no schedule,
  and so lose a schedule's reductions.
- If an optimizer overrides `learning_rate`, the override must start from `super().learning_rate`.
  Otherwise a callback that changes the rate raises an error.
- With a `train_step` of your own, callbacks act on `self.optimizer` and on other optimizers that
  the model holds, also inside lists, dicts and objects. They do not act on the optimizer that an
  inner model was compiled with, and warn if that one makes updates.

**Weight averages**

- The model holds the average from the end of an epoch's last batch until the next epoch begins. So
  a checkpoint from the middle of an epoch holds the raw weights.
- If you set weights while the model holds the average, as in `on_epoch_end`, kerasx warns, and both
  training and the average continue from your values. Set them in `on_epoch_begin` instead.
- Non-trainable weights are averaged too, unless their layer is frozen or they hold an infinity.
- Averages are kept in float32 or wider, whatever the type of the weights.

**Paths**

The path of a file may hold `{epoch}`, counted from 1, and any logged value, as in
`"{epoch:03d}-{val_loss:.3f}.keras"`. A value that the epoch did not log is written as `nan`, and
`{{` gives a literal brace. The folder of `Resume` takes no such fields.

A run replaces and deletes only its own files. If a path names any other file, `fit` raises an error
before it trains, unless you pass `overwrite=True`. Keras's callbacks have no such check, so
`CSVLogger` still needs `append=True`. A run's own files are:

- those that it wrote before `Resume` continued it, also if they were moved. If you copy a run, the
  copy owns the copied files and not the originals, provided that the files and the folder of
  `Resume` are on one disk or in one bucket;
- those of the `fit` that it continues, with `initial_epoch` or `BackupAndRestore`. A loaded model
  owns the files of earlier epochs at that path, if their weights have the same shapes as its own;
- for `SaveBest`, those of any earlier `fit` of the same model with the same monitor and loss. A new
  `SaveBest` object must also score the same data.

**A second `fit`**

With the same model, the same callback objects and an `initial_epoch`, the callbacks continue where
they stopped, and the step is not traced again. A pickled copy of a callback also continues, on any
model with the same weights.

A callback starts over if you leave out `initial_epoch`, use another model, or have changed the
weights in between. Its files and its reductions of the learning rate stay.

**Compiling again**

You can freeze or unfreeze layers and call `compile`, between two fits or from a callback. Then:

- Best scores and best weights are kept, unless the callback monitors a loss and the next `fit` has
  a different loss.
- `PatienceStopping` keeps counting, or counts from 0 if it had stopped training. If it restored the
  best weights, the next `fit` starts from those.
- A weight average continues, and includes the unfrozen weights. Training continues from the raw
  weights. A layer that you freeze between fits keeps its averaged value. One that you freeze from a
  callback is still averaged.
- A new optimizer starts at step 0, also for annealing, and without the old one's reductions.

`Resume` cannot repeat a `compile` that a callback made. It raises an error if its checkpoint is of
another optimizer, and warns if other weights were trainable. Use `Unfreeze`, or make each stage a
`fit` with a folder of its own.

**In a training loop of your own**

Put the callbacks in a `keras.callbacks.CallbackList`, call its hooks, and train with
`train_on_batch`. The callbacks act on the model until `on_train_end`, or until its next `fit` or
loop begins. Pass the list to `evaluate` too, so that an average is what gets validated.

`CallbackList` takes the arguments of `fit` as keywords, such as `initial_epoch` to continue an
earlier loop, or `validation_data` for an average's `log_raw`. It copies the logs that you pass, so
read `learning_rate` from a `History` in the list. These raise an error:

- `Resume`, `Rollback` and `TimeLimit`, which need `fit`.
- A model that is not built. Call `test_on_batch` first.
- Calling `on_epoch_end` without `on_epoch_begin`.
- Updating with `optimizer.apply`, if a callback acts inside the step. Use schedules and optimizer
  wrappers there.
- Training after `evaluate` has put an average in the model. Call `on_epoch_begin` first, or
  validate inside `with average.averaged_weights():`.

**Beside other callbacks**

- kerasx swaps the weights in place of Keras's `SwapEMAWeights`, exactly and through any optimizer
  wrappers. kerasx's callbacks see the average that was validated, and others do with
  `swap_on_epoch=True`. A subclass with hooks of its own is refused.
- A local file of `CSVLogger` gets a new column whenever a new value is logged, with `NA` in the
  earlier rows.
- A callback of yours may forward its hooks to one of kerasx's, which then runs at your callback's
  place in the order. A `Resume`, `Rollback` or `TimeLimit` must be an attribute of your callback.
"""

from kerasx.callbacks.anneal import Anneal, MomentumAdjustor
from kerasx.callbacks.averaging import (
    ExponentialMovingAverage,
    PolyakAveraging,
    StochasticWeightAveraging,
)
from kerasx.callbacks.controllers import MonitorBasedLRAdjuster, ReduceLROnPlateau
from kerasx.callbacks.decay import (
    AnnealedLearningRate,
    ExponentialDecay,
    LinearDecay,
    LinearDecayOverEpoch,
    OneOverEpoch,
)
from kerasx.callbacks.diagnose import Diagnose
from kerasx.callbacks.evaluate import Evaluate
from kerasx.callbacks.evaluate_average import EvaluateAverage
from kerasx.callbacks.guard import TerminateOnNonFinite
from kerasx.callbacks.log_steps import LogSteps
from kerasx.callbacks.patience import PatienceStopping
from kerasx.callbacks.post_hoc import PostHocAveraging
from kerasx.callbacks.resume import Resume
from kerasx.callbacks.rollback import Rollback
from kerasx.callbacks.save_best import SaveBest
from kerasx.callbacks.time_limit import TimeLimit
from kerasx.callbacks.unfreeze import Unfreeze
from kerasx.loop.callback import Callback

__all__ = [
    "Anneal",
    "AnnealedLearningRate",
    "Callback",
    "Diagnose",
    "Evaluate",
    "EvaluateAverage",
    "ExponentialDecay",
    "ExponentialMovingAverage",
    "LinearDecay",
    "LinearDecayOverEpoch",
    "LogSteps",
    "MomentumAdjustor",
    "MonitorBasedLRAdjuster",
    "OneOverEpoch",
    "PatienceStopping",
    "PolyakAveraging",
    "PostHocAveraging",
    "ReduceLROnPlateau",
    "Resume",
    "Rollback",
    "SaveBest",
    "StochasticWeightAveraging",
    "TerminateOnNonFinite",
    "TimeLimit",
    "Unfreeze",
]
