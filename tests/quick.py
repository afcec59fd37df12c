"""Makes tracing and compiling cheap. The tests' programs run for moments, so that is their cost."""

import functools
import gc
import os
from importlib.metadata import version

# With the variable XLA_FLAGS set to nothing, the tests compile as users' programs do.
XLA_FLAGS = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


def jax_flags():
    """Adds the older code generator, which takes half the time. An unknown flag is fatal."""
    flags = os.environ["XLA_FLAGS"]
    if flags == XLA_FLAGS and version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    return flags


def speed_up_tracing():
    """Call it once in each process that trains."""
    import keras

    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf
        from tensorflow.python.framework import ops

        # TensorFlow filters and records the Python stack of each operation that it traces. That
        # serves only the text of errors, and no public setting stops the recording.
        tf.debugging.disable_traceback_filtering()
        ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
    # Tracing makes millions of objects, and the collector would walk the frameworks each time.
    gc.freeze()
    gc.set_threshold(50_000)


def is_quick():
    return os.environ["XLA_FLAGS"] == XLA_FLAGS


def skip_functions_for_eager_operations():
    """Starts TensorFlow, which would otherwise make a function of each new eager operation."""
    from tensorflow.python.eager import context

    context.ensure_initialized()
    context.pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, False)
