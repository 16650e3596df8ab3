"""Tiny data, models and recipes for the tests."""

import json
import os
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import tifffile
import torch
from PIL import Image

import sslkit
from sslkit.config.loader import load_user_config
from sslkit.data.labels.targets import Targets
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.shards import get_full
from sslkit.encoders.encoder import Encoder, EncoderSpec, Preprocessing
from sslkit.evaluation.probes.feature_dataset import FeatureDataset
from sslkit.methods import Progress
from sslkit.methods.registry import BUILT_IN
from sslkit.pipeline.builders import build_gradients, build_method_for_training, build_trainer
from sslkit.pipeline.preparation import prepare_run
from sslkit.training.run_directory import RunDirectory

REPOSITORY = Path(__file__).parents[1]
METHODS = list(BUILT_IN)
BACKBONES = {
    "vit": {
        "name": "vit_tiny_patch16_224",
        "args": {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "drop_path_rate": 0.3},
    },
    "dinov3": {
        "name": "vit_small_patch16_dinov3",
        "args": {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "drop_path_rate": 0.3, "qkv_bias": True},
    },
    "resnet": {"name": "resnet10t", "args": {"channels": [8, 8, 16, 16], "stem_width": 8, "output_stride": 8}},
    "convnext": {"name": "convnext_atto", "args": {"dims": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "patch_size": 1}},
    "efficientnet": {"name": "test_efficientnet", "args": {"output_stride": 8}},
}
GRAPH_METHODS = ["simclr", "swav", "dino", "attribute-masking", "graph-context", "motif", "descriptors"]
GRAPH_BACKBONES = {
    "gin": {"name": "gin", "virtual_node": True},
    "gcn": {"name": "gcn"},
    "dmpnn": {"name": "dmpnn"},
    **{
        structure: {"name": "graph-transformer", "structure": structure}
        for structure in ("diffusion", "shortest-path", "chromatic")
    },
}
VIT_ONLY = ("mae", "dinov2", "ijepa")
PAIRS = [
    (method, kind)
    for method in METHODS
    for kind in ("vit", "resnet", "convnext")
    if method not in VIT_ONLY or kind == "vit"
]
VARIANTS = [(method, {}) for method in METHODS]
VARIANTS.append(("dino", {"method__balancing": "sinkhorn", "method__head_batch_norm": True}))
VARIANTS.append(("context", {"method__strangers": True}))
_LARGE_DINOV2 = {"method__balancing": "sinkhorn", "method__separate_heads": True, "backbone__args__reg_tokens": 2}
VARIANTS.append(("dinov2", _LARGE_DINOV2 | {"method__head_batch_norm": True}))
VARIANTS.append(("deepcluster", {"method__memory": 16}))
VARIANTS.append(("jigsaw", {"method__strangers": True}))
VARIANTS.append(
    ("ijepa", {"method__masking": "random", "method__centre_targets": True, "method__evaluated": "student"})
)
_GRAM_ANCHORING = {"method__gram_weight": 2.0, "method__gram_anchor": 0.2, "method__prototype_gain": True}
VARIANTS.append(("dinov2", _GRAM_ANCHORING | {"backbone__uniform_drop_path": True}))
_DINO = {"hidden_widths": [16], "bottleneck_width": 8, "prototypes": 12, "teacher_horizon": 1.0}
_DINO |= {"head_batch_norm": False, "balancing": "centring"}  # as in the paper
_BYOL = {"hidden_widths": [16], "embedding_width": 8, "teacher_horizon": 1.0}
_IJEPA = {"masking": "blocks", "centre_targets": False, "evaluated": "teacher"}  # as in the paper
_HEADS = {
    "byol": _BYOL | {"last_batch_norm": False},
    "ijepa": {"decoder_width": 16, "decoder_depth": 1, "decoder_heads": 2, "teacher_horizon": 1.0} | _IJEPA,
    "lejepa": {"hidden_widths": [16], "embedding_width": 8, "directions": 5, "sigreg_weight": 0.05},
    "mocov3": _BYOL | {"last_batch_norm": True},
    "vicreg": {"hidden_widths": [16], "embedding_width": 12, "covariance_weight": 1},
    "context": {"hidden_widths": [16], "grid": 3, "strangers": False},
    "deepcluster": {"hidden_widths": [16], "embedding_width": 8, "centroids": 5, "clusterings": 3, "memory": None},
    "dino": _DINO,
    "dinov2": _DINO | {"separate_heads": False, "mask_ratio": [0.1, 0.5]},
    "distill": {"hidden_widths": [16], "pooled_width": 20, "patch_width": 6, "patch_grid": 2, "patch_weight": 0.5},
    "exemplar": {"hidden_widths": [16], "embedding_width": 8},
    "jigsaw": {"hidden_widths": [16], "grid": 3, "permutations": 6, "puzzles": 2, "patch_width": 4, "strangers": False},
    "mae": {"decoder_width": 16, "decoder_depth": 1, "decoder_heads": 2},
    "simclr": {"hidden_widths": [16], "embedding_width": 8},
    "swav": {"hidden_widths": [16], "embedding_width": 8, "prototypes": 12, "queue_length": 12, "queue_start": 0},
}


def build_tiny_settings(method, backbone="vit", **more):
    """Overrides for a run that takes milliseconds a step. In `more`, `__` stands for a dot."""
    settings = {
        "method": _HEADS[method],
        "backbone": BACKBONES[backbone],
        "image_size": 16,
        "batch_size": 8,
        "steps": 4,
        "precision": "fp32",
        "runtime.workers": 0,
        "runtime.evaluations": 1,
        "runtime.report": False,
    }
    if method in ("context", "jigsaw"):
        settings["views.global.size"] = 2
    if method in ("byol", "lejepa", "mocov3"):
        settings["views.global.size"] = 1
    if method == "dinov2":
        settings["views.local.count"] = 2
    if {"duration", "epochs"} & set(more):
        del settings["steps"]
    return settings | build_bare_settings(method) | {name.replace("__", "."): value for name, value in more.items()}


def build_tiny_graph_settings(method, backbone="gin", **more):
    """`build_tiny_settings`, for molecules."""
    settings = {
        "method": _HEADS.get(method, {"neighbourhood": 2, "inner": 1, "outer": 3} if method == "graph-context" else {}),
        "backbone": GRAPH_BACKBONES[backbone] | {"width": 8, "depth": 2},
        "batch_size": 8,
        "steps": 4,
        "precision": "fp32",
        "runtime.report": False,
    }
    return settings | {name.replace("__", "."): value for name, value in more.items()}


def build_bare_settings(method):
    """What a bare method name cannot do without."""
    return {"teacher": os.environ["SSLKIT_TEST_TEACHER"]} if method == "distill" else {}


def write_encoder(directory, kind="vit", size=16, seed=0):
    """An export with random weights, which stands for a published model."""
    preprocessing = Preprocessing(size=size, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))
    spec = EncoderSpec(architecture=BACKBONES[kind] | {"live_residuals": True}, preprocessing=preprocessing)
    return sslkit.export(Encoder.create(spec, seed=seed), directory)


def to_cli_options(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={json.dumps(value)}")]


def write_stripes(directory, per_class=12, size=(20, 24), seed=0):
    """Noisy stripes in two classes, across and down."""
    generator = np.random.default_rng(seed)
    for label, axis in (("across", 0), ("down", 1)):
        (directory / label).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            wave = np.sin(np.indices(size)[axis] * generator.uniform(0.6, 1.2) + generator.uniform(0, 6))
            pixels = 128 + wave[..., None] * generator.uniform(40, 90, 3) + generator.normal(0, 10, (*size, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / label / f"{index:03d}.png")
    return directory


def write_bands(directory, channels=13, per_class=8, size=(20, 24), dtype=np.uint16):
    """12-bit TIFFs in two classes, whose bands rise or fall in brightness."""
    generator = np.random.default_rng(0)
    for label, ends in (("falling", (3000, 500)), ("rising", (500, 3000))):
        (directory / label).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            levels = np.linspace(*ends, channels) + generator.uniform(-400, 400, (*size, channels))
            path = directory / label / f"{index:03d}.tif"
            tifffile.imwrite(path, levels.astype(dtype).transpose(2, 0, 1), metadata={"axes": "CYX"}, photometric=1)
    return directory


def write_shapes(directory, count=10, size=(24, 32), seed=0, levels=(0, 1, 2)):
    """A red and a green box on grey, beside their masks."""
    generator = np.random.default_rng(seed)
    for part in ("images", "masks"):
        (directory / part).mkdir(parents=True)
    for index in range(count):
        mask = np.zeros(size, np.uint8)
        for number in (1, 2):
            top, left = generator.integers(0, np.subtract(size, 12))
            mask[top : top + 12, left : left + 12] = number
        pixels = np.array([[90, 90, 90], [200, 40, 40], [40, 200, 40]])[mask] + generator.normal(0, 8, (*size, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"images/{index}.png")
        Image.fromarray(np.uint8(levels)[mask]).save(directory / f"masks/{index}.png")
    return directory


def build_molecule_rows():
    """Each of 20 scaffolds with six side chains: its SMILES, whether it is an amine, and its count of atoms."""
    rings = ["C1CC1", "C1CCC1", "C1CCOC1", "C1CCCCC1", "c1ccccc1", "c1ccsc1", "c1ccoc1", "C1CCSC1", "C1CCOCC1", "C1CO1"]
    cores = rings + [f"C2CC2C{ring}" for ring in rings]
    chains = ["N", "NCC", "C[C@H](N)CCCC", "O", "FC(F)", "C/C=C/CCC(=O)"]
    normalised = [chain + core for core in cores for chain in chains]
    return [(smiles, int("N" in smiles), sum(map(str.isalpha, smiles)) - smiles.count("H")) for smiles in normalised]


def write_molecules(path):
    rows = [
        f"{smiles},m{index},{amine},{atoms + 0.5}" for index, (smiles, amine, atoms) in enumerate(build_molecule_rows())
    ]
    path.write_text("\n".join(["smiles,name,label,size", *rows, ""]))
    return path


def build_blobs(count, task="classification", width=12, classes=4, separation=0.7):
    """Correlated features, and targets that they partly tell."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % classes
    centres = separation * torch.randn(classes, width, generator=generator)
    hidden = centres[labels] + torch.randn(count, width, generator=generator)
    numbers = (hidden[:, :classes] + torch.randn(count, classes, generator=generator)).double()
    values = {"classification": labels, "multi-label": (numbers > 0).double(), "regression": 50 + 9 * numbers}[task]
    features = hidden @ torch.randn(width, width, generator=generator)
    return FeatureDataset.from_matrix(features, Targets(task, list(map(str, range(classes))), values))


def read_directory_contents(source):
    return [source.read(index).tolist() for index in range(len(source))]


def assemble_training(method, data, settings):
    """The loop and the feed that `pretrain` would run."""
    context = get_distributed_context()
    run = RunDirectory(Path(context.run_and_broadcast(lambda: mkdtemp(dir=os.environ["SSLKIT_CACHE"]))))
    setup = prepare_run(load_user_config(method, {}, settings), data, None, run, context, context.hardware)
    method = build_method_for_training(setup, context)
    targets = setup.build_targets(run, None)
    trainer = build_trainer(setup, build_gradients(setup, method, targets, context))
    loader = setup.build_batch_loader(method, context)
    with targets.activate(trainer, loader):
        return trainer, loader


def load_first_samples(trainer, loader, step=0):
    return next(loader(step, trainer.context.get_shard_range(trainer.length.batch_size)))


def compute_gradients(module):
    gradients = {name: get_full(value.grad) for name, value in module.named_parameters() if value.grad is not None}
    module.zero_grad()
    return gradients


def compute_gradients_and_state(name, images, backbone="vit", **settings):
    small = build_tiny_graph_settings if backbone in GRAPH_BACKBONES else build_tiny_settings
    trainer, loader = assemble_training(
        name, images, small(name, backbone, **{"precision": "fp64", "optimizer__name": "sgd"} | settings)
    )
    trainer.gradients(load_first_samples(trainer, loader), Progress(0, 4, 0.5))
    gradients = compute_gradients(trainer.method)
    for step in range(3):
        trainer.train_step(load_first_samples(trainer, loader, step))
    return gradients, {name: get_full(value) for name, value in trainer.method.state_dict().items()}


def read_saved_tensors(run):
    return RunDirectory(Path(run)).checkpoints.read_newest().tensors


def get_newest_step(run):
    """By the checkpoints' names alone, so that a run in progress can be watched."""
    return max((int(path.stem.removeprefix("step-")) for path in run.checkpoints.list_paths()), default=0)


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
