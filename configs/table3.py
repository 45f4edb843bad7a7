"""Table 3 of the GMTR paper: any backbone under NGMv2 or BBGM, each with its authors' loss, rate and schedule.

    python -m experiments.main --config=configs/table3.py:xcit,bbgm,voc

The argument is BACKBONE,FRAMEWORK,DATA. Except on voc and spair, all rows take the settings of the data's config.
CeiT's weights are not on Hugging Face: see docs/weights.md. For results, see docs/ablations.md.
"""

from collections.abc import Iterable

from ml_collections import ConfigDict

from gmtr_jax.config.loading import choices, shipped

BACKBONES: dict[str, dict[str, object]] = {
    "querytrans": {},
    "vit": {"name": "vit"},
    "vgg16": {"name": "vgg", "weights": "timm/vgg16_bn.tv_in1k"},
    "resnet34": {"name": "resnet", "weights": "timm/resnet34.tv_in1k"},
    "xcit": {"name": "xcit", "weights": "timm/xcit_medium_24_p16_224.fb_in1k"},
    "ceit": {
        "name": "ceit",
        "weights": "ceit_base_patch16_224_150epochs.pth",
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
    },
}
FRAMEWORKS = {"ngmv2": "gnn", "bbgm": "discrete"}
DATA = "voc", "spair", "willow", "willow_small", "cub_small"

# Rate, epochs, steps an epoch, and the epochs after which the rates are halved. None stands for other backbones.
_SCHEDULES: dict[tuple[str, str, str | None], tuple[float, int, int, Iterable[int]]] = {
    ("voc", "ngmv2", None): (2e-3, 20, 2000, range(2, 13, 2)),
    ("voc", "ngmv2", "vgg16"): (2e-3, 20, 2000, range(2, 11, 2)),
    ("voc", "ngmv2", "resnet34"): (2.5e-3, 20, 2000, range(4, 17, 2)),
    ("voc", "bbgm", None): (2e-3, 20, 2000, range(2, 11, 2)),
    ("spair", "ngmv2", None): (2e-3, 20, 400, (4, 6, 8, 10)),
    ("spair", "ngmv2", "querytrans"): (1e-3, 25, 500, (2, 4, 6, 8)),
    ("spair", "ngmv2", "vgg16"): (2e-3, 20, 400, (4, 8, 12, 16)),
    ("spair", "ngmv2", "ceit"): (1e-3, 20, 400, (4, 8, 12, 16)),
    ("spair", "ngmv2", "xcit"): (1e-3, 20, 400, (4, 8, 12, 16)),
    ("spair", "bbgm", None): (2e-3, 20, 400, range(2, 11, 2)),
    ("spair", "bbgm", "vgg16"): (2e-3, 10, 400, range(2, 11, 2)),
}


def get_config(row: str = "") -> ConfigDict:
    backbone, framework, data = choices(row, BACKBONES, FRAMEWORKS, DATA)
    config, convolutional = shipped(data), backbone in ("vgg16", "resnet34")
    config.model.update(solver=FRAMEWORKS[framework], image_size=256 if convolutional else 224)
    config.model.backbone.update(BACKBONES[backbone])
    if framework == "bbgm" or convolutional:
        config.train.loss = "hamming" if framework == "bbgm" else "permutation"
    if data in ("voc", "spair"):
        rate, epochs, steps, halvings = _SCHEDULES.get((data, framework, backbone), _SCHEDULES[data, framework, None])
        config.seed = 233 if (backbone, framework, data) == ("querytrans", "ngmv2", "voc") else 123
        config.train.update(rate=rate, backbone_rate=rate / 100, steps=epochs * steps)
        config.train.update(halve_after=tuple(steps * n for n in halvings), validate_every=steps * (data == "spair"))
    return config
