import shutil
from collections import Counter

import pytest
import torch
import yaml
from torch.utils.data import TensorDataset

import sslkit
from support import (
    METHODS,
    PAIRS,
    assemble_training,
    assert_identical,
    build_bare_settings,
    build_tiny_settings,
    load_first_samples,
    read_metrics,
    read_saved_tensors,
    snapshot_directory,
    write_stripes,
)


@pytest.mark.parametrize(("method", "kind"), PAIRS)
@pytest.mark.slow
def test_every_method_trains_every_kind_of_backbone(method, kind, images, tmp_path):
    def weights(name, **settings):
        run = sslkit.pretrain(method, images, tmp_path / name, set=build_tiny_settings(method, kind, **settings))
        assert [row["step"] for row in read_metrics(run)] == [0, 1, 4]
        return torch.cat([value.flatten() for value in sslkit.load_encoder(run).parameters()])

    assert (weights("trained", optimizer__weight_decay=0) != weights("idle", optimizer__lr=0)).float().mean() > 0.5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("per_class", [1, 5])
@pytest.mark.slow
def test_a_bare_name_works_on_fewer_images_than_a_batch(method, per_class, tmp_path):
    data = write_stripes(tmp_path / "data", per_class)
    assert (
        read_metrics(sslkit.pretrain(method, data, tmp_path / "run", epochs=2, **build_bare_settings(method)))[-1][
            "step"
        ]
        == 2
    )


@pytest.mark.parametrize("resident", [True, False])
def test_a_dataset_of_float_tensors(resident, tmp_path):
    data = TensorDataset(torch.rand(16, 1, 16, 16), torch.arange(16) % 2)
    run = sslkit.pretrain("simclr", data, tmp_path, set=build_tiny_settings("simclr", resident=resident))
    assert sslkit.probe(run, data)["classes"] == ["0", "1"]


def test_the_saved_settings_are_a_recipe_that_repeats_the_run(run, images, tmp_path):
    assert_identical(
        read_saved_tensors(sslkit.pretrain(run / "config.yaml", images, tmp_path / "a")), read_saved_tensors(run)
    )
    other_seed = read_saved_tensors(sslkit.pretrain(run / "config.yaml", images, tmp_path / "b", seed=1))
    assert not torch.equal(other_seed["method.head.0.weight"], read_saved_tensors(run)["method.head.0.weight"])


def test_a_finished_run_is_left_alone_wherever_its_data_moves(run, images, tmp_path, capsys):
    before = snapshot_directory(run)
    sslkit.pretrain("simclr", shutil.copytree(images, tmp_path / "moved"), run, set={"runtime.workers": 1})
    assert "already finished" in capsys.readouterr().out
    assert snapshot_directory(run) == before


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("dino", {}, "holds a simclr run"),
        ("simclr-cifar10", {}, "other settings"),
        ("simclr", {"seed": 3}, "seed is 0, not 3"),
        ("simclr", {"backbone": "resnet18"}, "backbone.name is resnet10t, not resnet18"),
        ("simclr", {"steps": 9}, "sslkit pretrain .*config.yaml --extend .* --steps 9"),
    ],
)
def test_another_runs_directory_is_refused_with_the_difference(recipe, options, message, run, images):
    before = snapshot_directory(run)
    with pytest.raises(sslkit.InputError, match=message):
        sslkit.pretrain(recipe, images, run, **options)
    assert snapshot_directory(run) == before


def test_other_data_is_refused(run, test_images):
    with pytest.raises(sslkit.InputError, match="other data: 24 images"):
        sslkit.pretrain("simclr", test_images, run)


def test_a_subset_trains_on_the_same_random_images_in_every_epoch(tmp_path):
    read = []

    class Watched(TensorDataset):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    data = Watched(torch.rand(40, 3, 16, 16))
    trainer, loader = assemble_training(
        "exemplar", data, build_tiny_settings("exemplar", subset=16, epochs=3, resident=False)
    )
    read.clear()
    for step in range(6):
        load_first_samples(trainer, loader, step)
    assert sorted(Counter(read).values()) == [3] * 16 and max(read) > 16
    run = sslkit.pretrain(
        "exemplar", data, tmp_path, set=build_tiny_settings("exemplar", subset=16, epochs=3, resident=True)
    )
    assert read_metrics(run)[-1]["step"] == 6 and len(read_saved_tensors(run)["method.classes.weight"]) == 16


def test_the_callers_random_state_is_untouched(images, tmp_path):
    before = torch.get_rng_state()
    sslkit.pretrain("simclr", images, tmp_path, set=build_tiny_settings("simclr"))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_resolved_settings_are_saved_and_printed_when_verbose(images, tmp_path, capsys, caplog):
    caplog.set_level("DEBUG", logger="sslkit")
    config = yaml.safe_load((sslkit.pretrain("swav", images, tmp_path, steps=1) / "config.yaml").read_text())
    assert (config["batch_size"], config["image_size"], config["method"]["prototypes"]) == (24, 20, 8)
    assert "prototypes: 8" in capsys.readouterr().out
