"""Batches for `fit`, shuffled in a reproducible order.

**How `Resume` finds its place in the data**

Build the data as in the first start, with the same seeds. If the source has a complete state of its
own, kerasx restores that. Otherwise it reads batches without training on them, with a progress bar
unless `fit` is silent. A *pass* is one reading of all the data.

- `batches` is read again from the start of the epoch. Arrays, a `PyDataset` and a torch
  `DataLoader` are read from the start of the current pass.
- A generator or an endless `PyDataset` is read from the start of the run. So is `tf.data` with a
  seeded random `map`, or with a `shuffle` before a finite `repeat` or a `cache`.
- Other `tf.data` is read from the start of the pass, and one batch for each earlier pass if it
  shuffles. But on TensorFlow without a strategy, an endless pipeline, or one of unknown length with
  `steps_per_epoch`, is not read again. Its iterator is saved, unless that exceeds 256 MB, or the
  pipeline calls Python or has a shuffle that may run out.
- Grain is not read again, unless it refuses its saved state, as its `DataLoader` does for a source
  with no `__repr__`, or it draws from a global generator on TensorFlow.
- torchdata's `StatefulDataLoader` is not read again on torch, if it has no workers, no sampler of
  yours and no `IterableDataset`.

If a `PyDataset` shuffles in `on_epoch_begin` or `on_epoch_end`, kerasx repeats those calls with the
random state that they had. If it has `get_state()` and `set_state(state)`, kerasx uses those
instead.

The order of the following data cannot be repeated. kerasx warns at the first checkpoint, and a
resumed run is valid but not exact:

- `tf.data` that shuffles or draws random numbers with no seed, draws them in a parallel `map`, or
  has `deterministic=False`;
- a dataset that you have distributed yourself;
- a `DataLoader` with persistent workers, or with `in_order=False`;
- a `PyDataset` with workers, and a `steps_per_epoch` below its length;
- arrays that Keras 3.12 or earlier shuffles on TensorFlow;
- a generator as `validation_data`, or `validation_steps` of shuffled data, since the position in
  the validation data is not saved.

On resuming, kerasx warns if a generator or Grain gives another last batch than it did, as a
`grain.DataLoader` does with another `worker_count`. It also warns if an earlier `fit` in this
process has read data that cannot be rewound.

**Resuming with another batch size**

The run goes on with the next example, so the next batch may be a short one. If `steps_per_epoch`
changes too, the same share of the epoch counts as done. A `PyDataset` needs the attribute
`batch_size` and `shuffle=False`. Without the attribute, the run goes on as far into the epoch as it
was. With sparse or ragged data, or `tf.data` on several TensorFlow workers, less than one batch of
examples may be repeated.
"""

from kerasx.data.batching import batches

__all__ = ["batches"]
