"""Makes tracing and compiling cheap. The tests' programs run for moments, so that is their cost."""

import functools
import gc
import os
from importlib.metadata import version
from pathlib import Path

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


def speed_up_tracing(optimizes=True):
    """Call it once in each process that trains. Scripts that users run keep `optimizes`."""
    import keras

    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf
        from tensorflow.python.framework import ops

        # TensorFlow filters and records the Python stack of each operation that it traces. That
        # serves only the text of errors, and no public setting stops the recording.
        tf.debugging.disable_traceback_filtering()
        ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
        if not optimizes and os.environ.get("XLA_FLAGS") == XLA_FLAGS:
            optimize_graphs(False)
            _run_eager_operations_directly()
    # Tracing makes millions of objects, and the collector would walk the frameworks each time.
    gc.freeze()
    gc.set_threshold(50_000)


def optimize_graphs(is_wanted):
    """Optimizing a graph of TensorFlow's takes longer than the few steps that a test runs."""
    import tensorflow as tf

    is_off = os.environ.get("XLA_FLAGS") == XLA_FLAGS and not is_wanted
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": is_off})


def _run_eager_operations_directly():
    """TensorFlow would make and optimize a function for each new eager operation."""
    from tensorflow.python.eager import context

    make = context.pywrap_tfe.TFE_NewContext

    def made(options):  # Only now, since a script may first set its devices up.
        handle = make(options)
        context.pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(handle, False)
        return handle

    context.pywrap_tfe.TFE_NewContext = made


def share_compiled_programs(folder):
    """Has JAX keep its programs in a folder that all test processes use. Many are the same."""
    import jax
    from jax._src.lru_cache import LRUCache

    def put(cache, key, value):  # JAX's own would let another process read half a file.
        (partial := Path(folder, str(os.getpid()))).write_bytes(value)
        partial.replace(Path(folder, f"{key}-cache"))

    LRUCache.put = put
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
