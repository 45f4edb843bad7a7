"""Table 4 of the GMTR paper: the solver and the positional encoding. All else is as in the data's own config.

    python -m experiments.main --config=configs/table4.py:no_solver,voc

The argument is ROW,DATA. For results, see docs/ablations.md.
"""

from ml_collections import ConfigDict

from gmtr_jax.config.loading import choices, shipped

ROWS: dict[str, dict[str, object]] = {
    "gmtr": {},
    "gcn": {"solver": "gnn"},
    "no_solver": {"solver": "none"},
    "no_position": {"refinement": False},
    "gcn_no_position": {"solver": "gnn", "refinement": False},
}


def get_config(argument: str = "") -> ConfigDict:
    row, data = choices(argument, ROWS, ("voc", "spair", "willow", "willow_small", "cub_small"))
    config = shipped(data)
    config.model.update(ROWS[row])
    return config
