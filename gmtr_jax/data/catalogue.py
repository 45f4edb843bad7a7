"""Opens a data set by the name that configs use."""

from pathlib import Path

from ml_collections import ConfigDict

from gmtr_jax.data.builder import KeypointBuilder
from gmtr_jax.data.generated import Generated
from gmtr_jax.data.spair import Spair
from gmtr_jax.data.voc import Voc
from gmtr_jax.data.willow import Willow
from gmtr_jax.errors import choose


def prepare(data: ConfigDict) -> KeypointBuilder:
    """The prepared data set that a config's `data` section describes."""
    root, cache = Path(data.root).expanduser(), Path(data.cache).expanduser() / "data"
    builders = {
        "generated": lambda: Generated(root, cache, data.images),
        "spair": lambda: Spair(root, cache),
        "voc": lambda: Voc(root, cache),
        "willow": lambda: Willow(root, cache),
    }
    builder = choose("data.name", data.name, builders)()
    builder.prepare()
    return builder
