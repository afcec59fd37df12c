"""Restores a checkpoint in a run whose script may have changed since, and says what has.

The inventory restores by position, so the saved state is first rewritten into one that this script
could have saved. These modules each fit a part:

- `_revising.py`: the callbacks' states, and the raw weights in place of a dropped average.
- `runs/layers.py`: what is kept by a layer's number, and the layers' seeds.
- `_refitting.py`: the optimizers' slots, counts and rates, by the roles from `state/slots.py`.
- `_spans.py`: the length of each `WarmupDecay`.
- `data/position.py`: the position in the data, to another batch size.
"""

from kerasx._util import _variables
from kerasx._util._types import State
from kerasx.callbacks import _refitting, _revising, _spans
from kerasx.callbacks._base_rates import BaseRates
from kerasx.callbacks._progress import Progress
from kerasx.loop.run import Run
from kerasx.runs import former_optimizers, identity, layers, migrations
from kerasx.runs import optimizers as stored
from kerasx.runs.callbacks import Resumable
from kerasx.runs.folder import name_of

_MOST_RECORDED = 100
_NOT_UNDONE = (
    "The newest checkpoint in {folder} holds NaN or infinity that Rollback had yet to undo, which "
    "it cannot do with other settings. Delete {name}, or train one step with the former settings."
)
_DIVERGED = (
    "The run in {shown} has diverged: {name} holds NaN or infinity in {broken}. To go on from an "
    "earlier checkpoint, use `start_from` in a new folder. To start over, delete the folder."
)
_DIVERGED_ORIGIN = (
    "{shown} holds NaN or infinity in {broken}. Give an earlier checkpoint as `start_from`."
)


class Restorer:
    """Fits one saved state to the run, part by part. Nothing of the run changes until `restore`.

    Attributes:
        state: The checkpoint, as far as it has been fitted.
        shown: Where it is from, for messages: the run's folder, or the checkpoint of `start_from`.
        is_branch: Whether it is from `start_from`.
        changes: What differs, in words.
    """

    _refit: _refitting.Refit

    def __init__(
        self, run: Run, state: State, folder: str, origin: str | None, reopen: bool
    ) -> None:
        """Fits the callbacks' states, since they decide whether a stopped run goes on."""
        self._run, self.state = run, state
        self.shown, self.is_branch = origin or folder, origin is not None
        self._revision = _revising.revise(state, run, reopen)
        self.changes = self._revision.changes
        run.revised = self._revision.changed

    def fit_model(self) -> None:
        """Refuses other weights, and builds the optimizers that the saved run had built."""
        run, model, state = self._run, self._run.model, self.state
        migrations.add_combining_layers(state, model)
        tied = migrations.lists_tied_weights_twice(state, model)
        now = identity.identity(model, run.arguments["x"])
        if found := identity.difference(state["identity"], now, model, tied):
            advice = "A branch needs the same." if self.is_branch else "Use another folder."
            raise ValueError(f"{self.shown} holds a run with a different {found}. {advice}")
        self.changes[:0] = layers.refit(state, model)
        self._revision.show_raw_weights(state)
        former_optimizers.describe(
            state, model, lambda: run.inventory.save("optimizers", "more_optimizers")
        )
        _refitting.build_as_saved(model, stored.read(state))

    def fit_optimizers(self, rates: BaseRates, may_reset: bool, must_reset: bool) -> None:
        run, state = self._run, self.state
        self._refit = _refitting.Refit(run, state, rates)
        self._refit.apply(self.shown, may_reset, must_reset)
        self.changes[:0] = self._refit.changes
        state["settings"] = layers.renumbered(state["settings"], "optimizer", self._refit.numbers())

    def restore(self, progress: Progress) -> None:
        run, state, refit = self._run, self.state, self._refit
        if "in_epoch" in state and any(map(_is_of_metrics, self.changes)):
            state["in_epoch"]["metrics"] = []  # The running sums are stored by position.
        progress.restore(state)
        refit.start_new_state()
        self.changes += _spans.restore(run, state, list(refit.waiting), bool(self.changes))
        if state["former_defaults"]:
            migrations.keep_former_accumulation(run.model, run.hooks)
        run.model.stop_training = state["stopped"]
        has_other_state = refit.has_changed or self._revision.dropped or self._revision.changed
        # Inside an epoch, `Rollback` may yet undo NaN.
        if state["batches"] is None or has_other_state:
            self._refuse_non_finite()

    def _refuse_non_finite(self) -> None:
        if not (broken := _variables.non_finite(self._run.model)):
            return
        name = name_of(self.state)
        if self.state["batches"] is not None and not self.is_branch:
            raise ValueError(_NOT_UNDONE.format(folder=self.shown, name=name))
        message = _DIVERGED_ORIGIN if self.is_branch else _DIVERGED
        raise ValueError(message.format(shown=self.shown, name=name, broken=", ".join(broken)))

    def events(self) -> list[tuple[str, str]]:
        """The kind and message of those that the changes make."""
        found = [("settings_changed", f"{_revising.listed(self.changes, _MOST_RECORDED)}.")] * bool(
            self.changes
        )
        if joined := self._refit.joined:
            found.append(
                ("unfrozen", f"{len(joined)} more weights are trained, from {joined[0].path}.")
            )
        return found

    def begin_steps(self) -> None:
        """Finishes the restoring, once the model holds the raw weights and the step is made."""
        self._refit.update_by_waiting_gradients()
        for callback in self._run.joined if self._refit.has_changed else ():
            if isinstance(callback, Resumable):
                callback._forget_snapshots()


def _is_of_metrics(change: str) -> bool:
    return change.startswith(("metrics ", "weighted_metrics "))
