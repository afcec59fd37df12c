"""Every use of Keras's private API. Each name is looked up when needed, through `guard`.

If a name is gone, or a probe shows that it has lost its effect, the feature that needs it raises a
`RuntimeError`. `tests/test_guards.py` removes the names to see that. These are the exceptions:

- Without `_epoch`, `Resume` warns on TensorFlow. Without `_load_state`, Keras warns that it skips
  the state of optimizer wrappers of format 1.
- Without `_direction`, a metric's name tells its direction, or `mode` must be given.
- Without `_should_trace`, torch's `_version`, or `tf` in `serialization_lib`, a run is only slower.
- Only the tests notice a change in `_parallel_update_step`, Nadam's `_u_product`,
  `_purge_model_variables`, or the classes of `tf.data`. The same holds if `distribute_data_input`
  or `is_nnx_enabled` loses its effect.
- If the batch counters of `TensorBoard` and `ModelCheckpoint` are renamed, a resumed run counts
  from 0.

`ddp_model` is used in `backends/torch`, to train on torch's ranks. kerasx warns if it is gone, and
compares the workers' weights after an epoch.
"""
