import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from PIL import Image

import sslkit
from sslkit.methods import Lesson
from sslkit.training import teacher_cache
from sslkit.training.teacher_cache import TeacherInference
from sslkit.views.crops import compute_cell_centres
from support import (
    assemble_training,
    assert_identical,
    build_tiny_settings,
    load_first_samples,
    read_metrics,
    read_saved_tensors,
    write_bands,
    write_encoder,
    write_stripes,
)


def standardise(values):
    centred = values - values.flatten(0, -2).mean(0)
    return centred / centred.square().mean().sqrt()


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_targets_are_the_teachers_features_of_each_image(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_cache, "_MIN_SHARD_ROWS", 5)
    data = write_stripes(tmp_path / "data", size=(16, 16))
    teacher = write_encoder(tmp_path / "teacher", kind)
    widths = {"method__pooled_width": 16, "method__patch_width": 16}
    trainer, _ = assemble_training("distill", data, build_tiny_settings("distill", teacher=str(teacher), **widths))
    order = torch.randperm(24, generator=torch.Generator().manual_seed(0))
    encoder = sslkit.load_encoder(teacher)
    inputs = torch.stack([encoder.preprocess(path) for path in sorted(data.rglob("*.png"))])[order]
    (maps,) = encoder.model.forward_intermediates(inputs, 1, norm=True, intermediates_only=True)
    cells = F.normalize(F.adaptive_avg_pool2d(maps, 2)).movedim(1, -1)
    expected = {"pooled": standardise(F.normalize(encoder(inputs))), "patches": standardise(cells).movedim(-1, 1)}
    torch.testing.assert_close(
        trainer.gradients.targets(order), expected, rtol=0, atol=0.02
    )  # they are stored in float16


def test_a_wide_teachers_targets_keep_its_distances(teacher):
    features = F.normalize(torch.randn(20, 2048, generator=torch.Generator().manual_seed(0)))
    narrow = TeacherInference(
        sslkit.load_encoder(teacher), Lesson(512, 1, 0), "fp32", torch.device("cpu")
    )._project_to_width
    torch.testing.assert_close(torch.pdist(narrow(features, 512)) / 512**0.5, torch.pdist(features), rtol=0.15, atol=0)


def test_cell_centres_are_where_a_views_pixels_came_from(tmp_path):
    """In these images, red and green are a pixel's position."""
    down, across = (np.indices((48, 64)) + 0.5) / np.array([48, 64])[:, None, None]
    image = Image.fromarray((255 * np.dstack([across, down, down])).round().astype(np.uint8))
    for number in range(16):
        image.save(tmp_path / f"{number}.png")
    trainer, loader = assemble_training(
        "distill", tmp_path, build_tiny_settings("distill", batch_size=16, views__global={"turn": 1, "count": 3})
    )
    samples = load_first_samples(trainer, loader)
    pixels = samples.build_views(slice(None))["global"].inputs * loader.std[:, None, None] + loader.mean[:, None, None]
    geometry = samples.geometry["global"].flatten(0, 1)
    assert len(geometry[:, 4:].unique(dim=0)) == 8
    torch.testing.assert_close(
        compute_cell_centres(geometry, 4), F.avg_pool2d(pixels[:, :2], 4).movedim(1, -1), atol=0.01, rtol=0
    )


def test_a_student_predicts_its_teachers_features_on_unseen_images(images, tmp_path, teacher):
    unseen = write_stripes(tmp_path / "unseen", per_class=30, size=(16, 16), seed=3)

    def agreement(name, **settings):
        data = write_stripes(tmp_path / "data", per_class=60, size=(16, 16))
        whole = {"scale": [1, 1], "ratio": [1, 1], "flip": 0}
        settings = build_tiny_settings("distill", "convnext", batch_size=24, views__global=whole, **settings)
        run = sslkit.pretrain("distill", data, tmp_path / name, set=settings)
        actual, expected = (np.c_[sslkit.embed(encoder, unseen).features, np.ones(60)] for encoder in (run, teacher))
        return np.linalg.lstsq(actual, expected, rcond=None)[1].sum()  # what a linear map leaves unexplained

    assert agreement("taught", steps=150, optimizer__lr=0.03) < 0.6 * agreement("idle", optimizer__lr=0)


@pytest.fixture
def request_early_stop(monkeypatch):
    """Makes the job's time run out once the teacher has seen this many more batches. Returns the sizes of all."""
    seen = []
    call = TeacherInference.__call__
    monkeypatch.setattr(teacher_cache, "_MIN_SHARD_ROWS", 5)
    monkeypatch.setattr(
        TeacherInference, "__call__", lambda self, images: (seen.append(len(images)), call(self, images))[1]
    )

    def after(batches):
        limit = len(seen) + batches
        monkeypatch.setattr("sslkit.training.stopping.StopRequest.should_stop", lambda self: len(seen) >= limit)
        return seen

    return after


def test_a_stopped_teacher_resumes_and_is_then_not_needed(images, teacher, tmp_path, request_early_stop, monkeypatch):
    own = shutil.copytree(teacher, tmp_path / "own")
    settings = build_tiny_settings("distill", teacher=str(own))
    run = tmp_path / "run"
    uninterrupted = sslkit.pretrain("distill", images, tmp_path / "straight", set=settings)
    seen = request_early_stop(2)
    with pytest.raises(sslkit.Stopped, match="teacher's work"):
        sslkit.pretrain("distill", images, run, set=settings)
    request_early_stop(99)
    with monkeypatch.context() as patch, pytest.raises(sslkit.Stopped, match="at step 2"):
        patch.setattr(
            "sslkit.training.stopping.StopRequest.should_stop", lambda self: (run / "metrics.jsonl").stat().st_size
        )
        sslkit.pretrain("distill", images, run, set=settings | {"runtime.log_every": 1})
    assert sum(seen) == 2 * 24
    shutil.rmtree(own)
    assert_identical(read_saved_tensors(sslkit.pretrain("distill", images, run)), read_saved_tensors(uninterrupted))
    assert not (run / "teacher").exists()


def test_targets_never_mix_two_teachers(images, tmp_path, request_early_stop):
    settings = build_tiny_settings("distill", teacher=str(write_encoder(tmp_path / "teacher")))
    request_early_stop(2)
    with pytest.raises(sslkit.Stopped):
        sslkit.pretrain("distill", images, tmp_path / "run", set=settings)
    shutil.rmtree(tmp_path / "teacher")
    write_encoder(tmp_path / "teacher", seed=1)
    with pytest.raises(sslkit.InputError, match="has changed since"):
        sslkit.pretrain("distill", images, tmp_path / "run", set=settings)


def test_a_duration_covers_the_teacher_which_gets_a_third(images, tmp_path, monkeypatch):
    clock = [0.0]
    call = TeacherInference.__call__

    def slow(self, images):
        clock[0] += len(images) / 80
        return call(self, images)

    monkeypatch.setattr(TeacherInference, "__call__", slow)
    monkeypatch.setattr("sslkit.training.teacher_cache.perf_counter", lambda: clock[0])
    monkeypatch.setattr("sslkit.pipeline.images.teacher.perf_counter", lambda: clock[0])
    run = sslkit.pretrain("distill", images, tmp_path, set=build_tiny_settings("distill", duration=0.62))
    assert yaml.safe_load((run / "config.yaml").read_text())["subset"] == 16
    assert read_metrics(run)[1]["seconds"] > 16 / 80


def test_the_teacher_embeds_no_more_than_the_run_sees(images, tmp_path, request_early_stop):
    seen = request_early_stop(99)
    sslkit.pretrain("distill", images, tmp_path, set=build_tiny_settings("distill", steps=2))
    assert sum(seen) == 2 * 8


def test_tiles_bad_files_and_a_multichannel_teacher(bands, tmp_path):
    teacher = sslkit.pretrain("simclr", bands, tmp_path / "teacher", set=build_tiny_settings("simclr", "resnet"))
    data = shutil.copytree(bands, tmp_path / "data")
    (data / "rising/000.tif").write_bytes(b"")
    settings = build_tiny_settings("distill", teacher=str(teacher), data__tile=12, data__blank=0)
    student = sslkit.load_encoder(sslkit.pretrain("distill", data, tmp_path / "run", set=settings))
    assert student.spec.preprocessing.levels == sslkit.load_encoder(teacher).spec.preprocessing.levels


def test_incompatible_options_are_refused_before_anything_is_written(images, bands, teacher, tmp_path):
    of_bands = sslkit.pretrain("simclr", bands, tmp_path / "bands", set=build_tiny_settings("simclr"))
    fewer = write_bands(tmp_path / "fewer", per_class=2)
    for method, options, message in [
        ("distill", {}, "needs --teacher"),
        ("simclr", {"teacher": teacher}, "takes no teacher"),
        ("distill", {"teacher": tmp_path / "nothing"}, "does not exist"),
        ("distill", {"teacher": of_bands}, "3 channels, not 13"),
        ("distill", {"teacher": of_bands, "init": teacher, "data": fewer}, "scale their images differently"),
        ("dinov2", {"backbone": "resnet18"}, "Use dino with resnet18"),
    ]:
        with pytest.raises(sslkit.InputError, match=message):
            sslkit.pretrain(method, out=tmp_path / "run", steps=2, **{"data": images} | options)
        assert not (tmp_path / "run").exists()
