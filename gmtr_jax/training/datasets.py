"""A run's data sets, each prepared once."""

from ml_collections import FrozenConfigDict

from gmtr_jax.data import catalogue
from gmtr_jax.data.builder import Prepared
from gmtr_jax.training.hosts import all_agree, is_chief, say


class Datasets:
    def __init__(self, settings: FrozenConfigDict) -> None:
        """`settings` is a config's `data` section."""
        self._settings = settings
        self._prepared: dict[str, Prepared] = {}

    @property
    def named(self) -> bool:
        """Whether the run has data sets at all, rather than problems that it generates."""
        return "name" in self._settings

    def get(self, held_out: bool) -> Prepared:
        """The evaluation's data if `held_out`, and else the training's."""
        name = self._name(held_out)
        if name not in self._prepared:
            self._prepared[name] = self._prepare(name)
        return self._prepared[name]

    def opened(self, held_out: bool) -> bool:
        return self.named and self._name(held_out) in self._prepared

    def _name(self, held_out: bool) -> str:
        return (held_out and self._settings.test_name) or self._settings.name

    def _prepare(self, name: str) -> Prepared:
        """Hosts that may depend on the shared copy wait until the first has put it there."""
        if self._settings.shared and not is_chief():
            all_agree("shared")
        prepared = catalogue.prepare(self._settings, name)
        if self._settings.shared and is_chief():
            all_agree("shared")
        if shortfall := catalogue.shortfall(prepared):
            say(f"This copy of {name} is partial ({shortfall}). Its results are not comparable with published ones.")
        return prepared
