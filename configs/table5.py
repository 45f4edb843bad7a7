"""Table 5 of the GMTR paper: how a point gets its feature. Every row has the transformer solver.

    python -m experiments.main --config=configs/table5.py:cross_filter,voc

The argument is ROW,DATA. For results, see docs/ablations.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config.loading import choices, shipped

ROWS: dict[str, dict[str, object]] = {
    "bilinear": {"backbone": {"name": "vit"}},
    "cross": {"bilinear": False, "filter": False},
    "cross_filter": {"bilinear": False},
    "bilinear_cross": {"filter": False},
    "gmtr": {},
}


def get_config(argument: str = "") -> ConfigDict:
    row, data = choices(argument, ROWS, ("voc", "spair", "willow", "willow_small", "cub_small"))
    config = shipped(data)
    config.model.update(ROWS[row])
    return config
