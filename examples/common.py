"""The flags, data and set-up that the examples share."""

import gzip
import os
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from absl import app, flags

import kerasx

DATA_DIR = flags.DEFINE_string(
    "data_dir", None, "A folder of Fashion-MNIST's IDX files. By default scikit-learn's digits."
)
OUTPUT_DIR = flags.DEFINE_string("output_dir", None, "Where results go. By default runs/NAME.")
RESUME_DIR = flags.DEFINE_string("resume_dir", None, "A folder or URL to save in and resume from.")
STRATEGY = kerasx.flags.DEFINE_strategy("strategy", "auto", "Where to train.")
TPU_ADDRESS = flags.DEFINE_string("tpu_address", None, "For --strategy=tpu.")
CPU_DEVICES = flags.DEFINE_integer("cpu_devices", 1, "Splits the CPU, to try mirrored.", 1)
SEED = flags.DEFINE_integer("seed", 0, "Decides the first weights and the order of examples.", 0)
VERBOSE = flags.DEFINE_integer("verbose", 2, "As for `fit`.", 0, 2)

Pair = tuple[np.ndarray, np.ndarray]


class Data(NamedTuple):
    """Flat images from 0 to 1, with their labels."""

    train: Pair
    validation: Pair
    test: Pair


class Job:
    """One run of an example. Make it before anything else uses TensorFlow."""

    def __init__(self, name: str, argv: list[str]) -> None:
        if argv[1:]:
            raise app.UsageError(f"Not flags: {argv[1:]}. A flag file must be plain UTF-8.")
        if CPU_DEVICES.value > 1:
            kerasx.distribute.split_cpu(CPU_DEVICES.value)
        strategy = kerasx.distribute.get_strategy(STRATEGY.value, TPU_ADDRESS.value)
        self.scope, self.is_chief = strategy.scope, kerasx.distribute.is_chief(strategy)
        self.folder = _folder(OUTPUT_DIR) if OUTPUT_DIR.value else Path("runs", name)
        keras.utils.set_random_seed(SEED.value)

    def write_flags(self) -> None:
        """Makes the folder for results, with a file of the flags in force."""
        if self.is_chief:
            self.folder.mkdir(parents=True, exist_ok=True)
            modules = flags.FLAGS.flags_by_module_dict()
            own = [
                f
                for name in modules
                if not name.startswith(("absl", "tensorflow"))
                for f in modules[name]
            ]
            lines = [
                flag.serialize()
                for flag in own
                if flag.value is not None
                and "help" not in flag.name
                # A URL may hold a password.
                and not (flag.name == "resume_dir" and {"@", "?"} & set(flag.value))
            ]
            (self.folder / "flags.cfg").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def start(self, part: str = "", **saving: Any) -> list[keras.callbacks.Callback]:
        """Writes the flags, and returns the callbacks that every example has.

        `part` names one of several fits. `saving` holds further arguments of `Resume`.
        """
        self.write_flags()
        logger = keras.callbacks.CSVLogger(self.folder / f"history{part and '_'}{part}.csv")
        if not RESUME_DIR.value:
            return [logger]
        directory = f"{RESUME_DIR.value}/{part}" if part else RESUME_DIR.value
        return [logger, kerasx.callbacks.Resume(directory, **saving)]

    def say(self, text: str) -> None:
        if self.is_chief:
            print(text, flush=True)


def default(flag: flags.FlagHolder, text: Any) -> None:
    """Sets a flag that the user left out, so that it is written with the others."""
    if flag.value is None:
        flags.FLAGS[flag.name].parse(str(text))


def load_data() -> Data:
    if DATA_DIR.value:
        train, test = (_read_pair(_folder(DATA_DIR), part) for part in ("train", "t10k"))
    else:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

        x, y = load_digits(return_X_y=True)
        split = train_test_split(
            x.astype("float32") / 16, y, test_size=0.2, stratify=y, random_state=0
        )
        train, test = (split[0], split[2]), (split[1], split[3])
    cut = len(train[0]) * 9 // 10
    return Data((train[0][:cut], train[1][:cut]), (train[0][cut:], train[1][cut:]), test)


def classifier(features: int) -> keras.Sequential:
    hidden = [keras.layers.Dense(units, "relu") for units in (256, 128)]
    return keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(10)])


def _folder(flag: flags.FlagHolder) -> Path:
    # A shell leaves the `~` in `--flag=~/runs` alone, and so does a flag file.
    return Path(os.path.expanduser(flag.value))


def _read_pair(folder: Path, part: str) -> Pair:
    images = _read_idx(folder, f"{part}-images-idx3-ubyte")
    labels = _read_idx(folder, f"{part}-labels-idx1-ubyte")
    return images.reshape(len(labels), -1).astype("float32") / 255, labels.astype("int64")


def _read_idx(folder: Path, name: str) -> np.ndarray:
    found = [path for path in (folder / name, folder / f"{name}.gz") if path.is_file()]
    if not found:
        raise app.UsageError(f"--data_dir must hold {name} or {name}.gz. Received: {folder}")
    try:
        content = found[0].read_bytes()
        content = gzip.decompress(content) if found[0].suffix == ".gz" else content
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * content[3]).reshape(shape)
    except (EOFError, IndexError, OSError, ValueError) as error:
        raise app.UsageError(f"{found[0]} is not a whole IDX file: {error}") from error
