"""What the manual says becomes of the probes' weights, in NumPy. It calls nothing of kerasx."""

import math

import numpy as np

from tests.combined.recipes import AVERAGING, PROBES, RATE, STEPS

FIRST, TARGETS = np.array(list(PROBES.values())).T
STEERING = {
    "AnnealedLearningRate": lambda step, epoch: min(1, 4 / max(step, 1)),
    "ExponentialDecay": lambda step, epoch: 1.05**-step,
    "LinearDecay": lambda step, epoch: np.interp(step, [1, 12], [1, 0.25]),
    "LinearDecayOverEpoch": lambda step, epoch: np.interp(epoch + 1, [1, 5], [1, 0.25]),
    "OneOverEpoch": lambda step, epoch: 2 / (epoch + 2),
    "MonitorBasedLRAdjuster": lambda step, epoch: 1,
    "ReduceLROnPlateau": lambda step, epoch: 1,
}
SCHEDULES = {
    None: lambda step: 1,
    "keras": lambda step: 0.95**step,
    "kerasx": lambda step: 0.75 ** (step // 4),
}


class Mean:
    """A uniform or moving average of every `period`-th value."""

    def __init__(self, decay=None, every_steps=1, warmup=False, start_epoch=0, start_step=0, **_):
        self.decay, self.period, self.warmup = decay, every_steps, warmup
        self.start = start_epoch or start_step
        self.restart()

    def add(self, weights):
        self.seen += 1
        if self.seen % (self.period or 1) == 0:
            n, keep = self.samples, self.decay
            keep = n / (n + 1) if keep is None else keep
            keep = min(keep, (1 + n) / (10 + n)) if self.warmup else keep
            self.value = keep * self.value + (1 - keep) * weights if n else weights
            self.samples += 1

    def restart(self):
        self.value, self.seen, self.samples = None, 0, 0


class Lookahead:
    def __init__(self, sync_period, slow_step_size):
        self.period, self.part, self.steps, self.slow = sync_period, slow_step_size, 0, None

    def step(self, before, after):
        self.slow = before if self.steps % self.period == 0 else self.slow
        self.steps += 1
        return after if self.steps % self.period else self.slow + self.part * (after - self.slow)

    def restart(self):
        self.steps = 0


class Optimizer:
    """A nest of wrappers. Multipliers scale the rate of the innermost, wherever they stand."""

    def __init__(self, nest):
        *wrappers, (self.rule, self.settings) = nest
        self.batches = self.updates = 0
        self.rate, self.multipliers, self.layers, self.ema = RATE, np.ones(2), [], None
        self.first, self.second, self.gathered = np.zeros((3, 2))
        self.skips = any(name == "keras.LossScaleOptimizer" for name, _ in wrappers)
        for name, arguments in reversed(wrappers):
            self.multipliers[0] *= arguments.get("multipliers", {}).get("head", 1)
            self.multipliers[0] *= arguments["decay"] if name == "LayerwiseDecay" else 1
            if name in ("Lookahead", "Averaged"):
                self.layers.append((Lookahead if name == "Lookahead" else Mean)(**arguments))

    def apply(self, before, trainable, rate, **annealed):
        """The weights after one batch."""
        settings, gradient, weights = self.settings | annealed, before - TARGETS, before
        if self.skips and not np.isfinite(gradient).all():
            return weights
        self.batches, self.gathered = self.batches + 1, self.gathered + gradient
        gather, earlier = settings.get("gradient_accumulation_steps", 1), self.updates
        if self.batches % gather == 0:
            self.updates += 1
            rate = rate * self.multipliers
            change = self._change(self.gathered / gather, rate, settings)
            change = change - rate * settings.get("weight_decay", 0) * before
            weights, self.gathered = np.where(trainable, before + change, before), np.zeros(2)
        if settings.get("use_ema"):  # Keras moves it on every batch.
            keep = settings["ema_momentum"]
            self.ema = keep * self.ema + (1 - keep) * weights if earlier else weights
        for layer in self.layers if self.updates > earlier else ():
            if isinstance(layer, Lookahead):
                weights = layer.step(before, weights)
            elif earlier >= layer.start:
                layer.add(weights)
        return weights

    def _change(self, gradient, rate, settings):
        if self.rule == "SGD":
            self.first = settings["momentum"] * self.first - rate * gradient
            return self.first
        keep = settings.get("rho") or settings["beta_2"]
        self.second = keep * self.second + (1 - keep) * gradient**2
        if self.rule == "RMSprop":
            return -rate * gradient / np.sqrt(self.second + 1e-7)
        beta = settings["beta_1"]
        self.first = beta * self.first + (1 - beta) * gradient
        rate = rate * math.sqrt(1 - keep**self.updates) / (1 - beta**self.updates)
        return -rate * self.first / (np.sqrt(self.second) + 1e-7)

    def restart(self, kinds=(Lookahead, Mean)):
        """Has the wrappers begin again, since the weights were set."""
        for layer in self.layers:
            if isinstance(layer, kinds):
                layer.restart()

    def rewind(self, weights):
        self.restart()
        self.ema = None if self.ema is None else weights
        for slot in (self.first, self.second, self.gathered):
            slot[np.isnan(slot)] = 0

    def average(self):
        """What `fit` leaves in the model, if not the last weights."""
        means = [layer for layer in self.layers if isinstance(layer, Mean)]
        return means[-1].value if means else self.ema


class Best:
    """The lowest score so far, its weights, and how many scores had been seen by then."""

    def __init__(self):
        self.score, self.weights, self.at, self.seen = math.inf, None, 0, 0

    def improves(self, score, weights):
        self.seen += 1
        if better := score < self.score:
            self.score, self.weights, self.at = score, weights, self.seen
        return better


class Oracle:
    """Follows a recipe through its fits.

    Attributes:
        history: The probes as `on_epoch_end` sees them, and the rate of each epoch's last update.
        after_fits: The probes as each `fit` returns.
    """

    def __init__(self, recipe, fits, scores):
        self.recipe, self.listed = recipe, dict(recipe["callbacks"])
        self.optimizer, self.stopped = Optimizer(recipe["optimizer"]), False
        self.trainable = np.array([True, "frozen" not in recipe["model"]])
        self.raw = self.left = FIRST
        self.paused = {}
        self.history, self.after_fits = {name: [] for name in (*PROBES, "learning_rate")}, []
        self._start_callbacks()
        for fit in fits:
            for name, *details in fit.before:
                self._between(name, *details)
            self._fit(fit.epochs, scores)
            if self.stopped:
                break

    def _start_callbacks(self):
        self.cut, self.previous = 1.0, None
        self.plateau, self.patience = Best(), Best()
        self._start_mean()

    def _start_mean(self):
        averages = [name for name in AVERAGING if name in self.listed]
        self.mean = Mean(**self.listed[averages[0]]) if averages else None

    def _shown(self, to_kerasx=False):
        """The weights that `on_epoch_end` sees. kerasx's callbacks always see the validated."""
        swap = self.listed.get("keras.SwapEMAWeights")
        swaps = swap and (to_kerasx or swap["swap_on_epoch"])
        average = self.optimizer.ema if swaps else self.mean and self.mean.value
        return self.raw if average is None else np.where(self.trainable, average, self.raw)

    def _resting(self):
        """The weights between two fits, unless a callback has restored the best."""
        return self._shown() if self.mean else self.raw

    def _fit(self, epochs, scores):
        self.early, self.stock_plateau = Best(), Best()
        for kind, weights in self.paused.items():  # Each wrapper looks whether it left these.
            self.optimizer.restart(() if np.array_equal(weights, self.raw) else kind)
        for epoch in epochs:
            self._train(epoch, diverges=math.isnan(scores[epoch]))
            self._end_epoch(scores[epoch])
            if self.stopped:
                break
        self.paused[Lookahead] = self.raw
        if (average := self.optimizer.average()) is not None:
            self.raw = np.where(self.trainable, average, self.raw)
        self.paused[Mean] = self.raw
        self.left = self._resting()
        for name, _ in sorted(self.listed.items(), key=lambda item: item[0].startswith("keras.")):
            best = {"PatienceStopping": self.patience, "keras.EarlyStopping": self.early}.get(name)
            if best and self.listed[name]["restore_best_weights"] and best.weights is not None:
                changed, self.left = not np.array_equal(self.left, best.weights), best.weights
                # Only kerasx's own undoes this in a second fit, if the weights are still its best.
                if best is self.early and changed:
                    self._go_on_from_left()
        self.after_fits.append(dict(zip(PROBES, self.left, strict=True)))

    def _go_on_from_left(self):
        if not np.array_equal(self.left, self._resting()):
            self.raw = self.left
            self._start_mean()

    def _between(self, name, how=None):
        if name == "set_weights":
            self.raw = self.left = 0.5 * self.left
            self.optimizer.rate *= self.cut
            self._start_callbacks()
        elif name == "recompile":
            self._go_on_from_left()
            if how != "same":
                self.optimizer, self.cut = Optimizer(self.recipe["optimizer"]), 1.0
            if how == "toggle":
                self.raw = np.array([self.raw[0], self.left[1]])
                self.trainable = np.array([True, not self.trainable[1]])
                if self.mean and self.mean.samples:
                    self.mean.value = np.array([self.mean.value[0], self.left[1]])

    def _train(self, epoch, diverges):
        optimizer, mean, used = self.optimizer, self.mean, None
        if "keras.LearningRateScheduler" in self.listed:
            optimizer.rate = RATE / (1 + epoch % 3)
        if diverges:
            self.raw = np.where(self.trainable, np.nan, self.raw)
        for _ in range(STEPS):
            step, rate = optimizer.updates, self._rate(epoch)
            self.raw = optimizer.apply(self.raw, self.trainable, rate, **self._annealed(epoch))
            if optimizer.updates > step:
                used = rate
                if mean and mean.period and epoch >= mean.start:
                    mean.add(self.raw)
        if mean and not mean.period and epoch >= mean.start:
            mean.add(self.raw)
        self.history["learning_rate"].append(used)

    def _rate(self, epoch):
        optimizer = self.optimizer
        steering = [STEERING[name] for name in self.listed if name in STEERING]
        # Left to itself, Keras gives a schedule the count of micro-batches.
        counts_updates = steering or "kerasx_model" in self.recipe["model"]
        step = optimizer.updates if counts_updates else optimizer.batches
        base = optimizer.rate * SCHEDULES[self.recipe["schedule"]](step)
        return base * self.cut * math.prod(factor(step, epoch) for factor in steering)

    def _annealed(self, epoch):
        annealed = {}
        if anneal := self.listed.get("Anneal"):
            time = epoch if anneal["unit"] == "epoch" else self.optimizer.updates
            annealed["weight_decay"] = 0.2 * 0.5 ** (time // 2)
        if "MomentumAdjustor" in self.listed:
            annealed["momentum"] = np.interp(epoch + 1, [1, 4], [0.5, 0.8])
        return annealed

    def _end_epoch(self, score):
        shown, validated, listed = self._shown(), self._shown(to_kerasx=True), self.listed
        for name, value in zip(PROBES, shown, strict=True):
            self.history[name].append(value)
        if "MonitorBasedLRAdjuster" in listed:
            if math.isnan(score) or (self.previous and score > self.previous):
                self.cut *= 0.75
            elif self.previous and score > 0.5 * self.previous:
                self.cut *= 1.1
            self.previous = self.previous if math.isnan(score) else score
        if "keras.ReduceLROnPlateau" in listed and not self.stock_plateau.improves(score, shown):
            self.optimizer.rate *= 0.5
        if stopping := listed.get("PatienceStopping"):
            self.patience.improves(score, validated)
            allowed = max(stopping["initial_patience"], 1.25 * self.patience.at)
            self.stopped |= self.patience.seen >= allowed
        if "keras.EarlyStopping" in listed:
            self.early.improves(score, shown)
            self.stopped |= self.early.seen - self.early.at >= 2
        if "ReduceLROnPlateau" in listed and not self.plateau.improves(score, validated):
            self.cut *= 0.5
            if listed["ReduceLROnPlateau"]["restore_best_weights"] and self.plateau.at:
                self.raw = self.plateau.weights
                self.optimizer.rewind(self.raw)
                if self.mean and self.mean.samples:  # They count for all samples so far.
                    self.mean.value = self.raw


def assert_agrees(script, recipe):
    """Holds a finished script's probes and logged rates to NumPy's."""
    with np.errstate(invalid="ignore"):
        oracle = Oracle(recipe, script.fits, script.scores)
    compared = {}
    for name in PROBES:
        # Nothing is promised of an average while the weights are NaN.
        compared[f"logged {name}"] = [
            [v for e, v in enumerate(r.history[name]) if not math.isnan(script.scores[e])]
            for r in (script, oracle)
        ]
        compared[f"{name} after fit"] = [[f[name] for f in r.after_fits] for r in (script, oracle)]
    if "learning_rate" in script.history and script.kept:
        # An epoch whose updates were all skipped has used no rate.
        pairs = zip(script.history["learning_rate"], oracle.history["learning_rate"], strict=False)
        compared["logged rate"] = np.array([p for p in pairs if p[1] is not None]).T
    for name, (actual, expected) in compared.items():
        close = len(actual) == len(expected) and np.allclose(actual, expected, 1e-4, 1e-6, True)
        assert close, f"Not NumPy's {name}.\n{np.array(actual)}\n{np.array(expected)}"
