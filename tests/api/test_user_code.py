"""A user's own backbone, augmentations and method."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import v2

import sslkit
from processes import Launch, run_pretraining, run_script, run_to_completion
from sslkit.data.opening import open_source
from sslkit.evaluation.baseline import build_random_init_baseline
from support import (
    REPOSITORY,
    assemble_training,
    assert_identical,
    build_tiny_settings,
    load_first_samples,
    read_metrics,
    read_saved_tensors,
)


@pytest.fixture
def script(tmp_path):
    source = re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/bring-your-own.md").read_text(), re.S)[1]
    assert len(source.splitlines()) < 60
    (tmp_path / "mine.py").write_text(source)
    return tmp_path / "mine.py"


class Network(nn.Module):
    """As users write them: `view` needs contiguous memory."""

    def __init__(self, in_chans=3):
        super().__init__()
        self.convolution = nn.Conv2d(in_chans, 4, 3, stride=2)
        self.offset = nn.Parameter(torch.full((1, 16), 7.0))

    def forward(self, images):
        pooled = nn.functional.adaptive_avg_pool2d(self.convolution(images).relu(), 2)
        return pooled.view(len(images), -1) + self.offset


@pytest.mark.slow
@pytest.mark.parametrize("process_count", [1, 2])
def test_the_documented_script_resumes_bit_identically(process_count, script, images, tmp_path):
    for name, stop_step, status in (("whole", None, 0), ("stopped", 25, 75), ("stopped", None, 0)):
        with Launch(process_count, run_script, script, [images, tmp_path / name], stop_step) as launch:
            assert launch.wait_for_statuses() == [status] * process_count
    assert "Resuming at step 25" in launch.output and "untrained backbone" in launch.output
    assert_identical(read_saved_tensors(tmp_path / "stopped"), read_saved_tensors(tmp_path / "whole"))
    assert read_metrics(tmp_path / "whole")[-1]["loss"] < read_metrics(tmp_path / "whole")[0]["loss"]


def test_a_stored_run_imports_nothing_until_its_code_is_named_again(script, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script.write_text(f"open('imported', 'w').close()\n{script.read_text()}")
    settings = {"backbone.args.width": 4, "views.global.operations": "mine:drop_channels", "steps": 2}
    command = [*run_pretraining("mine:Contrastive", images, "run", settings), "--backbone", "mine:build_network"]
    assert run_to_completion(1, command)[0] == [0]
    (tmp_path / "imported").unlink()
    for command in (["embed", "run", "--data", images, "--out", "a.npz"], ["report", "run"]):
        statuses, output = run_to_completion(1, command)
        assert statuses == [2] and "--backbone mine:build_network" in output
    assert run_to_completion(1, run_pretraining("auto", images, "run", {}))[0] == [2]
    assert not (tmp_path / "imported").exists()
    assert run_to_completion(1, ["export", "run", "--out", "export", "--backbone", "mine:build_network"])[0] == [0]
    assert (tmp_path / "export/model.onnx").is_file()


def test_an_entry_point_needs_no_naming(images, bands, tmp_path, monkeypatch):
    (tmp_path / "installed_networks.py").write_text(
        "import torch\nbuild = lambda in_chans: torch.nn.Conv2d(in_chans, 5, 3)"
    )
    (tmp_path / "networks-1.dist-info").mkdir()
    (tmp_path / "networks-1.dist-info/METADATA").write_text("Name: networks\nVersion: 1\n")
    (tmp_path / "networks-1.dist-info/entry_points.txt").write_text(
        "[sslkit.backbones]\nlinear = installed_networks:build"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = sslkit.pretrain("simclr", bands, tmp_path / "run", set=build_tiny_settings("simclr") | {"backbone": "linear"})
    monkeypatch.setattr("sslkit.user_code._allowed_paths", set())
    assert sslkit.embed(run, bands).features.shape == (16, 5)


def test_a_module_is_an_encoder_and_is_left_unchanged(images):
    network = Network()
    encoder = sslkit.load_encoder(network, image_size=16, mean=(0.5,) * 3, std=(0.25,) * 3)
    features, paths = sslkit.embed(encoder, images)
    torch.testing.assert_close(torch.from_numpy(features[:1]), network(encoder.preprocess(paths[0])[None]))
    assert sslkit.embed(network, images).features.shape == (24, 16)
    result = sslkit.compare([network, Network()], train=images, probes="knn")
    assert result["encoders"] == ["encoder 1", "encoder 2", "encoder 1, untrained"]
    assert network.training and network.offset.requires_grad

    baseline = build_random_init_baseline(encoder.spec, open_source(images), torch.device("cpu")).model.network
    assert baseline.offset.abs().max() < 1
    assert not torch.equal(baseline.convolution.weight, network.convolution.weight)


def test_a_wide_network_on_small_maps_stays_contiguous(images, tmp_path):
    class WideNetwork(nn.Sequential):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    network = WideNetwork(nn.Conv2d(3, 64, 4, stride=4), nn.Conv2d(64, 64, 3, padding=1))
    run = sslkit.pretrain("simclr", images, tmp_path, set=build_tiny_settings("simclr") | {"backbone": network})
    assert sslkit.embed(run, images, backbone=network).features.shape == (24, 64 * 16)


def test_a_module_trains_from_its_own_weights_and_fine_tunes(images, tmp_path):
    network = Network()
    settings = build_tiny_settings("dino", runtime__keep_every=4) | {"backbone": network}
    run = sslkit.pretrain("dino", images, tmp_path / "run", set=settings)
    assert_identical(sslkit.load_encoder(f"{run}@step=0").model.network.state_dict(), network.state_dict())
    sslkit.finetune(run, images, out=tmp_path / "tuned", backbone=network, steps=2)
    assert len(sslkit.predict(tmp_path / "tuned", images, backbone=network)["predicted"]) == 24
    with pytest.raises(sslkit.InputError, match=r"backbone\.name is"):
        sslkit.pretrain("dino", images, run, set=settings | {"backbone": nn.Conv2d(3, 4, 3)})
    with pytest.raises(sslkit.InputError, match="A job cannot take"):
        sslkit.submit("dino", images, tmp_path / "job", time="10", dry_run=True, set=settings)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (nn.Flatten(2), "no trainable parameter"),
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(2)), r"returns shape \[1, 4, 196\]"),
        (lambda: None, "Cannot call .* with in_chans=3"),
        (lambda in_chans: "resnet", "must return a torch.nn.Module, not str"),
        ("absent_module:build", "Cannot import 'absent_module:build'"),
    ],
)
def test_an_unusable_backbone_is_refused_before_anything_is_written(backbone, message, images, tmp_path):
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.pretrain("simclr", images, tmp_path / "run", set=build_tiny_settings("simclr") | {"backbone": backbone})
    assert not (tmp_path / "run").exists()


def load_views(data, step=0, rows=slice(None), **settings):
    trainer, loader = assemble_training("mae", data, build_tiny_settings("mae", resident=False, **settings))
    return load_first_samples(trainer, loader, step).build_views(rows)["global"].inputs


def scale_randomly(images, keys, most=1.0):
    return images.mul_(most * keys.uniform(1)[..., None, None])


class SeededTransform:
    """With albumentations' interface."""

    def set_random_seed(self, seed):
        self.generator = np.random.default_rng(seed)

    def __call__(self, *, image):
        return {"image": np.roll(image, self.generator.integers(16), axis=0)}


@pytest.mark.parametrize(
    "augmentation",
    [
        {"views__global__operations": scale_randomly},
        {"views__global__transform": v2.Compose([v2.RandomRotation(90), v2.Resize(24), v2.ToImage()])},
        {"views__global__transform": {"name": "torchvision.transforms.v2:RandomRotation", "args": {"degrees": 90}}},
        {"views__global__transform": SeededTransform()},
    ],
)
@pytest.mark.parametrize("kind", ["images", "bands"])
def test_an_augmentation_depends_on_the_samples_key_alone(augmentation, kind, request):
    data = request.getfixturevalue(kind)
    state = torch.get_rng_state()
    views = load_views(data, **augmentation)
    assert_identical(torch.get_rng_state(), state)
    assert not torch.allclose(views, load_views(data), atol=0.1)
    assert_identical(load_views(data, rows=slice(2, 5), runtime__workers=2, **augmentation), views[2:5])


def test_an_operation_gets_scaled_images_and_its_args(images):
    zeroed = load_views(images, views__global__operations=[{"name": scale_randomly, "args": {"most": 0}}])
    assert not zeroed.std((0, 2, 3)).any()
    torch.testing.assert_close(
        load_views(images, views__global__operations=lambda images, keys: images), load_views(images)
    )
    assert_identical(load_views(images, views__global__transform=v2.Identity()), load_views(images))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"operations": lambda images, keys: images * torch.rand(1)}, "different results for the same keys"),
        ({"operations": lambda images, keys: images[:, :1]}, "must return floats of its input's shape"),
        ({"operations": v2.RandomInvert}, "Cannot call|must return"),
        (
            {
                "transform": v2.Compose(
                    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.1])]
                )
            },
            "Leave out any normalisation",
        ),
        ({"transform": v2.Grayscale()}, "one image with 3 channels"),
    ],
)
def test_an_unusable_augmentation_is_refused(settings, message, images, tmp_path):
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.pretrain("mae", images, tmp_path, set=build_tiny_settings("mae") | {"views.global": settings})


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (sslkit.pretrain, {"recipe": 3, "data": "a", "out": "b"}, "recipe"),
        (sslkit.pretrain, {"recipe": "mae", "data": None, "out": "b"}, "data"),
        (sslkit.pretrain, {"recipe": "mae", "data": "a", "out": "b", "epochs": True}, "epochs"),
        (sslkit.pretrain, {"recipe": "mae", "data": "a", "out": "b", "set": [("steps", 3)]}, "set"),
        (sslkit.probe, {"encoder": {"weight": 1}, "train": "a"}, "encoder"),
        (sslkit.probe, {"encoder": "a", "train": "b", "baseline": "no"}, "baseline"),
        (sslkit.compare, {"encoders": ["a", None], "train": "b"}, "encoders"),
        (sslkit.embed, {"encoder": "a", "data": {"x": 1}}, "data"),
        (sslkit.pack, {"data": "a", "out": "b", "side": "64"}, "side"),
        (sslkit.report, {"runs": 5}, "runs"),
        (sslkit.submit, {"recipe": "mae", "time": "10", "data": "a", "out": 5}, "out"),
    ],
)
def test_an_argument_of_a_wrong_type_is_named(function, arguments, name):
    with pytest.raises(sslkit.InputError, match=f"the argument {name} must be"):
        function(**arguments)
