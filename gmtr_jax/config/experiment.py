"""What a config resolves to: a checked value that nothing changes afterwards."""

import dataclasses
import types
from collections.abc import Collection, Mapping
from typing import Any, Self

import flax.linen as nn
from flax.traverse_util import unflatten_dict
from ml_collections import FrozenConfigDict

from gmtr_jax.backbones.base import Compute
from gmtr_jax.config.defaults import default_settings
from gmtr_jax.config.fields import OWN, field_settings, from_settings
from gmtr_jax.errors import InputError
from gmtr_jax.hardware import Runtime, choose_compute
from gmtr_jax.models.family import Family, Settings
from gmtr_jax.models.registry import family_named, name_of

_AT_LEAST = {
    "seed": 0,
    "data.min_points": 1,
    "data.largest": 4,
    "data.turn": 0,
    "data.outliers": 0,
    "model.adapter": 0,
    "model.ensemble": 1,
    "model.image_size": 1,
    "model.landmarks": 1,
    "model.max_aspect": 1,
    "model.vote_weight": 0,
    "model.window": 0,
    "train.group_size": 2,
    "train.views": 0,
    "train.steps": 0,
    "train.batch_size": 1,
    "train.microbatches": 1,
    "train.keep_checkpoints": 1,
    "train.rate": 0,
    "train.backbone_rate": 0,
    "train.log_every": 1,
    "train.checkpoint_every": 1,
    "train.validate_every": 0,
    "eval.alpha": 0,
    "eval.seconds": 0,
    "eval.pairs_per_class": 1,
}
# The settings that take a user's module, by the argument of `load` that supplies it.
OWN_MODULES = {"backbone": "model.backbone.module", "solver": "model.solver"}


@dataclasses.dataclass(frozen=True)
class Experiment:
    model: Family
    runtime: Runtime
    start_from: str
    seed: int
    data: FrozenConfigDict
    train: FrozenConfigDict
    eval: FrozenConfigDict

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Raises `InputError` for a value out of range, or settings that do not go together."""
        for key, least in _AT_LEAST.items():
            if settings.get(key) is not None and not least <= settings[key] < 2**31:
                raise InputError(f"{key} must be at least {least} and below 2^31, not {settings[key]}.")
        if not all(step >= 0 and step % 1 == 0 for step in settings["train.halve_after"] or ()):
            raise InputError(f"train.halve_after must be numbers of steps, not {settings['train.halve_after']}.")
        if "://" in settings["data.cache"]:
            raise InputError("data.cache must be a local folder. For prepared data in a bucket, set data.shared.")
        model, runtime = model_of(settings), from_settings(Runtime, "model", settings)
        choose_compute(runtime, platform="cpu")  # these two only check their settings
        model.build(Compute())
        model.check(settings)
        sections = unflatten_dict(dict(settings), sep=".")
        data, train, evaluation = (FrozenConfigDict(sections[name]) for name in ("data", "train", "eval"))
        return cls(model, runtime, settings["model.start_from"], settings["seed"], data, train, evaluation)

    @property
    def settings(self) -> Settings:
        """All of it by dotted keys."""
        settings = {"seed": self.seed, "model.start_from": self.start_from}
        for name, section in {"data": self.data, "train": self.train, "eval": self.eval}.items():
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        return types.MappingProxyType(settings | model_settings(self.model) | field_settings(self.runtime, "model"))


def model_of(settings: Settings) -> Family:
    return from_settings(family_named(settings["model.name"]), "model", settings)


def model_settings(model: Family) -> dict[str, Any]:
    return {"model.name": name_of(model), **field_settings(model, "model")}


def with_own_modules(settings: Settings, modules: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Stored settings, with the user's modules back in their places. `modules` has them by their keys."""
    settings = dict(settings)
    for part, key in OWN_MODULES.items():
        if settings.get(key) == OWN:
            if not isinstance(modules.get(key), nn.Module):
                raise InputError(
                    f"{source} was trained with your own {part}, and holds no code. Supply that module: in Python "
                    f"as gmtr_jax.load(folder, {part}=module), or to a command through your --config file."
                )
            settings[key] = modules[key]
    return settings


def ignored(settings: Settings) -> dict[str, str]:
    """The settings that differ from their defaults, and would make no difference. Each has its reason."""
    defaults, unused = default_settings(settings["model.name"]), model_of(settings).unused(settings)
    return {key: reason for key, reason in unused.items() if settings[key] not in (None, defaults[key])}


def refuse_ignored(settings: Settings, chosen: Collection[str]) -> None:
    """`chosen` are the keys that the user has set for this model. Others may be left over from another."""
    problems = [f"{key} does not apply here: {why}." for key, why in ignored(settings).items() if key in chosen]
    if problems:
        raise InputError("\n".join(problems))
