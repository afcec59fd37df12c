"""Tells from the operations of a traced step whether to hand it to XLA, on a CPU."""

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
_CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")
_ROWS = 32  # Of the batch on which XLA is tried.


def gains_from_xla(trace: Any, spec: Any) -> bool:
    """Whether XLA can compile the trace for batches of `spec`, and is slower at nothing in it."""
    kinds = " ".join({node.op for node in pipelines.nodes_of(trace.graph.as_graph_def())})
    return not (_SLOWER.search(kinds) or _UNKNOWN.search(kinds)) and _compiles(trace, spec)


def means_the_same_in_xla(trace: Any, keeps_draws: bool) -> bool:
    """Whether XLA would drop no check of the trace, and ignore no seed.

    With `keeps_draws`, it must also draw the random numbers that TensorFlow's own kernels do.
    """
    graph = trace.graph.as_graph_def()
    for kind in {node.op for node in pipelines.nodes_of(graph)}:
        is_draw = _DRAWS.search(kind) and (keeps_draws or not kind.startswith("Stateless"))
        if is_draw or kind in _CHECKS:
            return False
    given = [x.op.name for x in trace.graph.inputs if x.dtype != tf.resource]
    bodies = [(graph.node, given)] + [
        (f.node_def, [x.name for x in f.signature.input_arg if x.type != tf.resource])
        for f in graph.library.function
    ]
    return not any(_looks_up(*body) for body in bodies)


def _looks_up(nodes: Any, given: list[str]) -> bool:
    """Whether the data chooses rows of a table. XLA would not refuse an index out of range.

    `given` are the arguments that hold data. Only kerasx picks rows of those.
    """
    from_data = set(given)
    for node in nodes:
        inputs = [name.partition(":")[0] for name in node.input if not name.startswith("^")]
        if "Gather" in node.op and inputs[1] in from_data and inputs[0] not in given:
            return True
        if node.op not in ("Shape", "ShapeN", "Size") and from_data.intersection(inputs):
            from_data.add(node.name)
    return False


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
