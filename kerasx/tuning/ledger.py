"""The file in which a search notes its trials' outcomes. docs/formats.md describes it."""

from kerasx.runs import settings
from kerasx.runs.stores import Store
from kerasx.tuning.training import Outcome

_NAME, _VERSION = "search.json", 1
TRIAL = "trial-"


class Ledger:
    """The outcome of each trial at each fraction of its steps, which a restart need not repeat."""

    def __init__(
        self, store: Store, search: settings.Settings, scoring: settings.Settings, writes: bool
    ) -> None:
        """`search` must be as in a saved search, and so must `scoring` once that has a score."""
        self._store, self._writes, self._settings = store, writes, search | scoring
        saved = store.read_notes(_NAME)
        if not saved and any(name.startswith(TRIAL) for name in store.names()):
            raise ValueError(f"{store.shown} holds trials, but its {_NAME} is lost or damaged.")
        if saved and saved.get("version") != _VERSION:
            raise ValueError(f"{store.shown} holds a search of a newer kerasx. Upgrade kerasx.")
        now = self._settings if saved.get("outcomes") else search
        if changes := settings.changes(saved.get("settings", {}), now):
            raise ValueError(
                f"{store.shown} holds another search: {'; '.join(changes[:3])}. Give each search "
                "a `directory` of its own."
            )
        self._outcomes = {
            (index, fraction): Outcome(*outcome)
            for index, fraction, *outcome in saved.get("outcomes", [])
        }
        self._write()

    def get(self, index: int, fraction: float) -> Outcome | None:
        return self._outcomes.get((index, fraction))

    def add(self, index: int, fraction: float, outcome: Outcome) -> None:
        self._outcomes[index, fraction] = outcome
        self._write()

    def _write(self) -> None:
        rows = [
            [*key, *(outcome[:2] if outcome.status == "diverged" else outcome)]  # JSON has no NaN.
            for key, outcome in self._outcomes.items()
        ]
        if self._writes:
            notes = {"version": _VERSION, "settings": self._settings, "outcomes": rows}
            self._store.write_notes(_NAME, notes)
