"""Trains every kind of model on this machine's default device, and compares with the record.

python -m tests.device_check --backend=jax
"""

import os

from absl import app, flags

BACKEND = flags.DEFINE_enum("backend", "tensorflow", ["tensorflow", "jax", "torch"], "For Keras.")
TOLERANCE = flags.DEFINE_float("tolerance", 1e-4, "TF32 or bfloat16 products need a wider one.", 0)


def main(argv):
    os.environ["KERAS_BACKEND"] = BACKEND.value
    from tests import jobs  # Only now, since importing Keras fixes the backend.

    errors = []
    for name, job in jobs.JOBS.items():
        model = job({})
        errors.append(jobs.error(name, jobs.weights(model)))
        print(f"{name}: largest error {errors[-1]:.1e} on {model.weights[0].value.device}")
    return int(max(errors) > TOLERANCE.value)


if __name__ == "__main__":
    app.run(main)
