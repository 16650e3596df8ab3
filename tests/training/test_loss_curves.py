"""Float64 loss curves of every method, compared with stored ones.

After a deliberate change to the mathematics, run this file with SSLKIT_TEST_UPDATE_CURVES=1 on one process.
"""

import json
import os
from pathlib import Path

import pytest

from support import (
    GRAPH_METHODS,
    VARIANTS,
    VIT_ONLY,
    assemble_training,
    build_tiny_graph_settings,
    build_tiny_settings,
    load_first_samples,
)

CURVES_PATH = Path(__file__).with_name("loss_curves.json")
STEP_COUNT = 6
OPTIMIZERS = [
    {"optimizer__name": "adamw", "optimizer__clip": 0.5, "optimizer__final_weight_decay": 0.4},
    {"optimizer__name": "lars", "optimizer__lr": 1.0},
    {"optimizer__name": "muon", "optimizer__layer_decay": 0.8},
    {"optimizer__name": "sgd", "optimizer__lr": 0.1},
    {"optimizer__name": "adamw", "optimizer__heads_first": 0.2},
]
# By name, so that a new method changes no other's case. The first is for the ViT, and the next for the ResNet.
FIRST_OPTIMIZERS = {"context": 0, "deepcluster": 2, "dino": 4, "dinov2": 1, "distill": 3, "exemplar": 0, "jigsaw": 2}
FIRST_OPTIMIZERS |= {"mae": 4, "simclr": 1, "swav": 3, "byol": 0, "ijepa": 2, "lejepa": 4, "mocov3": 1, "vicreg": 2}
FIRST_OPTIMIZERS |= {"dino-variant": 0, "context-variant": 2, "dinov2-variant": 4, "deepcluster-variant": 1}
FIRST_OPTIMIZERS |= {"jigsaw-variant": 3, "dinov2-gram": 0, "ijepa-variant": 0}
TITLES = [
    name + ("-gram" if "method__gram_weight" in variant else "-variant" * bool(variant)) for name, variant in VARIANTS
]
IMAGE_CASES = {
    f"{title}-{backbone}": (name, backbone, variant | OPTIMIZERS[(FIRST_OPTIMIZERS[title] + offset) % len(OPTIMIZERS)])
    for title, (name, variant) in zip(TITLES, VARIANTS, strict=True)
    for offset, backbone in enumerate(("vit", "resnet"))
    if backbone == "vit" or name not in VIT_ONLY
}
MOLECULE_BACKBONES = ["gin", "gcn", "diffusion", "shortest-path", "chromatic", "gin", "dmpnn"]
MOLECULE_CASES = {
    f"{name}-{backbone}": (name, backbone, {}) for name, backbone in zip(GRAPH_METHODS, MOLECULE_BACKBONES, strict=True)
}


@pytest.mark.parametrize("case", IMAGE_CASES | MOLECULE_CASES)
def test_the_loss_curve_is_unchanged(case, images, molecules):
    name, backbone, overrides = (IMAGE_CASES | MOLECULE_CASES)[case]
    build_settings, data = (
        (build_tiny_settings, images) if case in IMAGE_CASES else (build_tiny_graph_settings, molecules)
    )
    trainer, loader = assemble_training(
        name, data, build_settings(name, backbone, precision="fp64", steps=STEP_COUNT, **overrides)
    )
    losses = [
        trainer.train_step(load_first_samples(trainer, loader, step))["loss"].item() for step in range(STEP_COUNT)
    ]
    curves = json.loads(CURVES_PATH.read_text())
    if os.environ.get("SSLKIT_TEST_UPDATE_CURVES"):
        curves[case] = losses
        rows = [f"  {json.dumps(key)}: {json.dumps(curve)}" for key, curve in curves.items()]
        CURVES_PATH.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    # Initial weights and view parameters are drawn in float32, whose last bit depends on the processor.
    assert losses == pytest.approx(curves[case], rel=1e-3 if name == "distill" else 2e-5)
