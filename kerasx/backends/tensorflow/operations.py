"""Tells from the operations of a traced step whether XLA would run it faster on a CPU."""

import re
import warnings
from typing import Any

import tensorflow as tf

from kerasx._keras import pipelines
from kerasx._util._types import Nested, Tensor

# TensorFlow's own kernels are faster for images, sixfold for a convolution in XLA's loop, and for
# the sparse update of a table.
_SLOWER = re.compile("Conv[23]D|Pool|Resize|ImageProjective|ResourceScatter|ResourceSparse|Unique")
# Recurrent layers and Python. A trial of XLA would fail on them too, but print its error.
_UNKNOWN = re.compile("TensorList|PyFunc")
_DRAWS = re.compile("Random(?!UniformFullInt|Get)|Multinomial|TruncatedNormal|Shuffle")
_ROWS = 32  # Of the batch on which XLA is tried.


def gains_from_xla(trace: Any, spec: Any, keeps_draws: bool) -> bool:
    """Whether XLA can compile the trace for batches of `spec`, and is slower at nothing in it.

    With `keeps_draws`, it must also draw the random numbers that TensorFlow's own kernels do.
    """
    kinds = " ".join({node.op for node in pipelines.nodes_of(trace.graph.as_graph_def())})
    if _SLOWER.search(kinds) or _UNKNOWN.search(kinds) or (keeps_draws and _DRAWS.search(kinds)):
        return False
    return not _looks_up(trace.graph) and _compiles(trace, spec)


def _compiles(trace: Any, spec: Any) -> bool:
    """Whether XLA knows every operation and shape. That takes a fraction of the compiling."""

    @tf.function(jit_compile=True, autograph=False)
    def trial(*leaves: Tensor) -> Nested:
        return trace(tf.nest.pack_sequence_as(spec, leaves))

    leaves = [
        tf.TensorSpec([_ROWS if size is None else size for size in leaf.shape], leaf.dtype)
        for leaf in tf.nest.flatten(spec)
    ]
    with tf.init_scope(), warnings.catch_warnings(action="ignore"):
        device = tf.zeros(()).device  # To find one itself, it would draw a random number.
        try:
            trial.experimental_get_compiler_ir(*leaves)("hlo_serialized", device_name=device)
        except (ValueError, tf.errors.OpError):
            return False
    return True


def _looks_up(graph: tf.Graph) -> bool:
    """Whether it reads rows of a variable. XLA would not refuse an index that is out of range."""
    return any(
        op.type == "ResourceGather" or (op.type == "GatherV2" and _is_variable(op.inputs[0]))
        for op in graph.get_operations()
    )


def _is_variable(tensor: tf.Tensor) -> bool:
    op = tensor.op
    return _is_variable(op.inputs[0]) if op.type in ("Identity", "Cast") else "Variable" in op.type
