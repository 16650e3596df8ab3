import numpy as np
import pytest
import torch

import sslkit
from sslkit import InputError
from sslkit.config.automatic import resolve_image_recipe
from sslkit.config.loader import list_shipped_recipes, load_user_config
from sslkit.data.images.input_spec import InputSpec
from sslkit.data.images.statistics import DatasetStatistics
from sslkit.distributed.context import Hardware
from sslkit.distributed.parallelism import compute_state_bytes
from sslkit.pipeline.images.builders import build_method
from sslkit.pipeline.method_choice import choose_method
from sslkit.training.run_directory import RunDirectory
from support import METHODS

CLEAN = "method:\n  name: simclr\n  temperature: 0.3\noptimizer:\n  lr: 0.001\nsteps: 10\n"


def resolve_settings(recipe, *overrides, samples=50_000, size=32, device="cpu", **hardware):
    statistics = DatasetStatistics(np.array([[size, size]]), InputSpec(mean=(0.5,) * 3, std=(0.2,) * 3))
    return resolve_image_recipe(
        load_user_config(recipe, {}, ["precision=fp32", *overrides]),
        samples,
        statistics,
        Hardware(torch.device(device), **hardware),
    )


def resolve_file(tmp_path, content):
    (tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve_settings(tmp_path / "r.yaml")


@pytest.mark.parametrize("name", [f"{method}-{data}" for method in METHODS for data in ("imagenet", "cifar10")])
@pytest.mark.slow
def test_shipped_recipes_build_and_ignore_the_data(name):
    assert name in list_shipped_recipes()
    recipe = resolve_settings(name, "resident=false")
    assert recipe == resolve_settings(name, "resident=false", samples=10**6, size=500)
    if recipe.backbone.name.startswith("vit"):  # a whole ViT-L takes long to build
        recipe = resolve_settings(name, "backbone.args.depth=2")
    assert build_method(recipe, 3, 50_000).backbone.image_size == (224 if "imagenet" in name else 32)


@pytest.mark.parametrize("method", ["swav", "dino"])
def test_heads_and_prototypes_grow_with_the_data_and_the_run(method):
    sizes = [(500, "duration=1m"), (50_000, "duration=1m"), (1_300_000, "epochs=100")]
    few, brief, long = (resolve_settings(method, length, samples=samples).method for samples, length in sizes)
    assert few.prototypes < brief.prototypes < long.prototypes == type(long).model_fields["prototypes"].default
    assert brief.hidden_widths[0] < long.hidden_widths[0] == 2048


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("backbone", [None, "resnet18", "convnext_atto", "vit_tiny_patch16_224"])
def test_small_images_keep_their_resolution(backbone, size):
    recipe = resolve_settings("simclr", *([f"backbone={backbone}"] if backbone else []), size=size)
    shape = build_method(recipe, 3, 100).backbone.model.forward_features(torch.zeros(2, 3, size, size)).shape
    assert recipe.image_size == size
    assert shape[1] == 65 if len(shape) == 3 else min(shape[2:]) >= 4


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("10", "010"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "method: simclr\nmethod.temperature: '0.3'\noptimizer.lr: .001\nsteps: 1e1\n",
    ],
)
def test_a_recipe_as_people_save_it(content, tmp_path):
    assert resolve_file(tmp_path, content) == resolve_file(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a recipe"),
        ("steps: 3", "names no method"),
        (CLEAN + "steps: 20", "line 7.*steps is set twice"),
        (CLEAN + "epochs: 2", "only one of epochs and steps"),
        (CLEAN.replace("0.001", "0,001"), "optimizer.lr = '0,001'"),
        (CLEAN.replace("  lr", "\tlr"), "line 5"),
        (CLEAN + "x: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ((CLEAN + "# café").encode("latin-1"), "UTF-8"),
        ("a: " + "[" * 3000 + "]" * 3000, "nested deeper"),
        ("a: &a [*a]", "nested deeper"),
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)), "5,000 entries"),
        ("#" * 100_000, "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_recipe_files(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        resolve_file(tmp_path, content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("method.temprature=1", "Did you mean 'method.temperature'"),
        ("temperature=1", "Did you mean 'method.temperature'"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("optimiser.learning_rate=1", "Did you mean 'optimizer.lr'"),
        ("views.globl.flip=0", "Did you mean 'views.global.flip'"),
        ("batchsize=8", "Did you mean 'batch_size'"),
        ("optimizer=sgd", "is a section"),
        ("optimizer.lr=-1", "optimizer.lr = -1"),
        ("optimizer.lr=nan", "finite"),
        ("views.global.count=1", "must be at least 2 for simclr"),
        ("views.global.scale=[1, 0.5]", "lower bound comes first"),
        ("duration=soon", "such as 90s"),
        ("duration=1:30", "such as 90s"),
        ("steps", "name=value"),
    ],
)
def test_bad_settings(override, message):
    with pytest.raises(InputError, match=message):
        resolve_settings("simclr", override)


@pytest.mark.parametrize("text", ["5400", "5400s", "90m", "1.5h", "1h30m", "90 min", "01:30:00", "0-01:30:00"])
def test_durations(text):
    assert resolve_settings("simclr-cifar10", f"duration={text}").duration == 5400


@pytest.mark.parametrize(
    ("length", "size", "hardware", "expected"),
    [
        ("duration=10m", 400, {}, ("resnet18", 128, 256, "muon", False)),
        ("duration=10m", 400, {"memory_bytes": 8 * 2**30}, ("resnet18", 128, 128, "muon", False)),
        ("duration=10m", 400, {"process_count": 6}, ("resnet50", 224, 1536, "adamw", False)),
        ("epochs=100", 400, {"process_count": 64}, ("resnet50", 224, 4096, "adamw", False)),
        ("duration=10m", 32, {}, ("resnet18", 32, 256, "muon", True)),
        ("epochs=100", 224, {"memory_bytes": 80 * 2**30}, ("resnet50", 224, 256, "adamw", True)),
    ],
)
def test_defaults_follow_the_gpus_and_the_time(length, size, hardware, expected):
    recipe = resolve_settings("simclr", length, size=size, device="cuda", **hardware)
    assert (
        recipe.backbone.name,
        recipe.image_size,
        recipe.batch_size,
        recipe.optimizer.name,
        recipe.resident,
    ) == expected


def test_the_vit_g_recipe_has_its_documented_size():
    recipe = resolve_settings("dinov2-giant")
    with torch.device("meta"):
        method = build_method(recipe, 3, 50_000)
    assert round(compute_state_bytes(method) / 1e9, 1) == 25.0


@pytest.mark.parametrize("backbone", ["resnet18", "convnext_atto"])
def test_a_named_cnn_keeps_its_strides_in_a_brief_cpu_run(backbone):
    recipe = resolve_settings("simclr", f"backbone={backbone}", "duration=90s", size=64)
    assert (recipe.backbone.args, recipe.optimizer.name) == ({}, "muon")
    assert dict(recipe.views)["global"].size == 0.5
    assert resolve_settings("simclr", f"backbone={backbone}", "duration=90s", "optimizer.name=sgd").optimizer.lr == 1e-3


@pytest.mark.parametrize(
    ("device", "settings", "method", "view_count"),
    [
        ("cpu", ["duration=1m"], "simclr", 4),
        ("cpu", ["duration=1m", "views.global.count=3"], "simclr", 3),
        ("cpu", ["duration=1h"], "simclr", 2),
        ("cpu", ["duration=1m", "backbone=resnet18"], "simclr", 2),
        ("cuda", ["duration=5m"], "simclr", 2),
        ("cuda", ["epochs=500"], "mocov3", 2),
        ("cuda", ["epochs=500", "backbone=vit_small_patch16_224"], "dinov2", 2),
        ("cpu", ["teacher=some-export"], "distill", 1),
    ],
)
def test_auto_follows_the_device_the_length_and_the_backbone(device, settings, method, view_count, images):
    hardware = Hardware(torch.device(device))
    choice = choose_method(load_user_config("auto", {}, settings), images, None, hardware)
    statistics = DatasetStatistics(np.array([[32, 32]]), InputSpec(mean=(0.5,) * 3, std=(0.2,) * 3))
    recipe = resolve_image_recipe(choice.user_config, 50_000, statistics, hardware)
    assert (recipe.method.name, dict(recipe.views)["global"].count) == (method, view_count)
    assert choice.reason.startswith(f"Method: {method}, because")


def test_auto_trains_resumes_and_continues(images, molecules, teacher, tmp_path, stop_after):
    settings = {"steps": 3, "batch_size": 8, "runtime.report": False, "runtime.evaluations": 1}
    stop_after.add(1)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("auto", images, tmp_path / "images", set=settings)
    for name, data, init, method in (
        ("images", images, None, "simclr"),
        ("continued", images, teacher, "dinov2"),
        ("molecules", molecules, None, "descriptors"),
    ):
        run = RunDirectory(sslkit.pretrain("auto", data, tmp_path / name, init=init, set=settings))
        assert (run.read_config()["method"]["name"], run.read_metrics()[-1]["step"]) == (method, 3)
    with pytest.raises(sslkit.InputError, match="Name the method instead"):
        sslkit.pretrain("auto", images, tmp_path / "refused", set={"method.temperature": 0.3})
