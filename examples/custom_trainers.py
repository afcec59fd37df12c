"""Trainers to copy: CycleGAN, VAE-GAN, domain adaptation, distillation and a mean teacher.

Run it to train each for an epoch, with small networks on random data.
"""

from functools import partial

import keras
import numpy as np
from keras import layers, ops

import kerasx
from kerasx.gan import losses


class CycleGAN(kerasx.Trainer):
    """Two generators translate unpaired examples, and undo each other (Zhu et al. 2017)."""

    def compute_objectives(self, batch, step):
        a, b = batch
        models = self.networks["generators"] + self.networks["critics"]
        to_a, to_b, judge_a, judge_b = (partial(m, training=step.training) for m in models)
        fake_a, fake_b = to_a(b), to_b(a)
        d_a, g_a = losses.least_squares(judge_a(a), judge_a(fake_a))
        d_b, g_b = losses.least_squares(judge_b(b), judge_b(fake_b))
        objectives = {"critics": {"a": d_a, "b": d_b}}
        if step.needs("generators"):
            objectives["generators"] = {
                "adversarial": g_a + g_b,
                "cycle": 10 * (ops.abs(to_a(fake_b) - a) + ops.abs(to_b(fake_a) - b)),
                "identity": 5 * (ops.abs(to_a(a) - a) + ops.abs(to_b(b) - b)),
            }
        return objectives


class VaeGan(kerasx.Trainer):
    """A VAE that compares reconstructions by the critic's features (Larsen et al. 2016)."""

    def compute_objectives(self, x, step):
        encoder, decoder, critic = (
            partial(m, training=step.training) for m in self.networks.values()
        )
        mean, log_variance = ops.split(encoder(x), 2, axis=-1)
        width = mean.shape[-1]
        rebuilt = decoder(mean + ops.exp(log_variance / 2) * step.normal(width))
        sampled = decoder(step.normal(width))
        real, *fakes = critic(x), critic(rebuilt), critic(sampled)
        fake_logits = ops.concatenate([fake["logits"] for fake in fakes], axis=-1)
        d, g = losses.non_saturating(real["logits"], fake_logits)
        kl = ops.sum(ops.square(mean) + ops.exp(log_variance) - log_variance - 1, axis=-1) / 2
        distance = ops.sum(ops.square(fakes[0]["features"] - real["features"]), axis=-1) / 2
        return {
            "encoder": {"kl": kl, "features": distance},
            "decoder": {"adversarial": g, "features": 0.1 * distance},
            "critic": d,
        }


class DomainAdversarial(kerasx.Trainer):
    """Features that hide the domain (Ganin et al. 2016). The minus sign reverses the gradient."""

    def __init__(self, networks, ramp_batches, **kwargs):
        super().__init__(networks, **kwargs)
        self.ramp_batches = ramp_batches
        self.accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")

    def call(self, x):
        return self.networks["classifier"](self.networks["features"](x))

    def compute_objectives(self, batch, step):
        x, labels = batch
        features, classifier, critic = (
            partial(m, training=step.training) for m in self.networks.values()
        )
        source, target = features(x["source"]), features(x["target"])
        logits = classifier(source)
        step.update_metric(self.accuracy, labels, logits)
        label = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        domain, _ = losses.non_saturating(critic(source), critic(target))
        strength = ops.tanh(5 * ops.cast(step.batches, "float32") / self.ramp_batches)
        return {
            "features": {"label": label, "confusion": -strength * domain},
            "classifier": label,
            "critic": domain,
        }


class Distiller(kerasx.Trainer):
    """A student learns the softened predictions of frozen teachers (Hinton et al. 2015)."""

    def __init__(self, student, teachers, temperature=2.0, **kwargs):
        super().__init__({"student": student, "teachers": teachers}, **kwargs)
        self.temperature = temperature

    def compute_objectives(self, batch, step):
        (x, labels), t = batch, self.temperature
        opinions = [ops.softmax(teacher(x) / t) for teacher in self.networks["teachers"]]
        logits = self.networks["student"](x, training=step.training)
        step.log("accuracy", ops.equal(ops.argmax(logits, axis=-1), labels))
        soft = keras.losses.categorical_crossentropy(
            sum(opinions) / len(opinions), logits / t, True
        )
        hard = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        return {"student": {"soft": 0.9 * t * t * soft, "hard": 0.1 * hard}}


class MeanTeacher(kerasx.Trainer):
    """A frozen teacher follows the student's moving average, as in BYOL."""

    def compute_objectives(self, batch, step):
        (x, y), student, teacher = batch, self.networks["student"], self.networks["teacher"]
        noisy = student(x + 0.1 * step.normal(x.shape[1]), training=step.training)
        return {"student": {"error": ops.square(noisy - y), "gap": ops.square(noisy - teacher(x))}}

    def after_update(self, name, updates):
        decay = ops.minimum(ops.cast(updates, "float32") / 100, 0.99)
        teacher, student = self.networks["teacher"], self.networks["student"]
        for own, other in zip(teacher.weights, student.weights, strict=True):
            own.assign(decay * own + (1 - decay) * other)


def network(outputs):
    return keras.Sequential([layers.Dense(16, "tanh"), layers.Dense(outputs)])


def adam():
    return keras.optimizers.Adam(1e-3, beta_1=0.5)


def train(trainer, plan, *data, frozen=()):
    trainer.compile({name: adam for name in trainer.networks if name not in frozen}, plan=plan)
    logs = trainer.fit(*data, verbose=0).history
    print(type(trainer).__name__, ", ".join(f"{name}={logs[name][0]:.3g}" for name in logs))


def main():
    x = np.random.default_rng(0).normal(size=(128, 4)).astype("float32")
    y, labels = np.tanh(x[::-1]), x.argmax(axis=1)

    # Networks that share an objective and an optimizer are listed as one.
    networks = {"generators": [network(4), network(4)], "critics": [network(1), network(1)]}
    train(CycleGAN(networks), [("generators", "critics")], x, y)

    inputs = keras.Input((4,))
    features = layers.Dense(8, "tanh")(inputs)
    critic = keras.Model(inputs, {"features": features, "logits": layers.Dense(1)(features)})
    networks = {"encoder": network(2 * 3), "decoder": network(4), "critic": critic}
    train(VaeGan(networks), [tuple(networks)], x)

    networks = {"features": network(8), "classifier": network(4), "critic": network(1)}
    domains = {"source": x, "target": x + 0.5}
    train(DomainAdversarial(networks, ramp_batches=100), [tuple(networks)], domains, labels)

    teachers = [network(4), network(4)]  # Trained ones, such as an ensemble's `members`.
    train(Distiller(network(4), teachers), ["student"], x, labels, frozen=["teachers"])

    networks = {"student": network(4), "teacher": network(4)}
    train(MeanTeacher(networks), ["student"], x, y, frozen=["teacher"])


if __name__ == "__main__":
    main()
