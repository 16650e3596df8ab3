import shlex
import shutil
from collections import namedtuple

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import sslkit
from sslkit.cli.app import app
from sslkit.data import storage
from sslkit.data.formats import directories, pack_writer, packing
from sslkit.data.images.decode_options import DecodeError, DecodeOptions
from sslkit.data.opening import open_source
from support import (
    assert_identical,
    build_tiny_settings,
    read_directory_contents,
    read_saved_tensors,
    snapshot_directory,
)


def files(directory):
    return {path.name: content for path, content in snapshot_directory(directory).items()}


@pytest.mark.parametrize("mapped_from", [1, 2**22])
def test_deep_pixels_survive_in_several_parts(mapped_from, bands, tmp_path, monkeypatch):
    monkeypatch.setattr(pack_writer, "PART_BYTES", 50_000)
    monkeypatch.setattr(packing, "_JOB_BYTES", 1)
    monkeypatch.setattr(storage, "_MAPPED_BYTES", mapped_from)
    packed = open_source(sslkit.pack(bands, tmp_path))
    assert (
        read_directory_contents(packed) == read_directory_contents(open_source(bands))
        and packed.read(0).dtype == np.uint16
    )
    assert len(list(tmp_path.glob("part-*"))) == 4


def test_an_interrupted_pack_resumes_to_the_same_bytes(images, tmp_path, monkeypatch):
    monkeypatch.setattr(pack_writer, "PART_BYTES", 10_000)
    monkeypatch.setattr(packing, "_JOB_BYTES", 3000)
    monkeypatch.setattr("sslkit.api.pack.count_usable_cores", lambda: 0)
    whole = files(sslkit.pack(images, tmp_path / "whole"))
    blocks = packing._encode_blocks
    requested = []

    def interrupted(source, options, indices):
        requested.append(indices.start)
        if len(requested) == 6:
            raise KeyboardInterrupt
        return blocks(source, options, indices)

    monkeypatch.setattr(packing, "_encode_blocks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sslkit.pack(images, tmp_path / "cut")
    for name in ("index.bin", "part-00001.bin"):  # as a kill would leave them
        with (tmp_path / "cut" / name).open("ab") as file:
            file.write(b"half")
    with pytest.raises(sslkit.InputError, match=r"unfinished \(10 of 24"):
        open_source(tmp_path / "cut")
    assert files(sslkit.pack(images, tmp_path / "cut")) == whole and requested[6] == 10


def test_shrinking_keeps_the_shape_and_makes_other_data(images, bands, tmp_path):
    small = open_source(sslkit.pack(images, tmp_path / "a", side=10))
    expected = Image.open(images / "across/000.png").resize((12, 10), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(small.read(0), expected, atol=1)
    assert small.fingerprint != open_source(images).fingerprint
    deep = open_source(sslkit.pack(bands, tmp_path / "b", side=10)).read(0)
    np.testing.assert_allclose(deep.mean((0, 1)), open_source(bands).read(0).mean((0, 1)), atol=10)


def test_a_run_resumes_on_a_pack_of_its_data_broken_files_and_all(images, tmp_path, monkeypatch):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "down/000.png").write_bytes(b"")
    packed = sslkit.pack(data, tmp_path / "packed")
    with pytest.raises(DecodeError, match="not an image"):
        open_source(packed).read(12)
    uninterrupted = sslkit.pretrain("mae", data, tmp_path / "straight", set=build_tiny_settings("mae"))
    with monkeypatch.context() as patch, pytest.raises(sslkit.Stopped):
        patch.setenv("SSLKIT_STOP_AT", "1")
        sslkit.pretrain("mae", data, tmp_path / "run", set=build_tiny_settings("mae"))
    assert_identical(
        read_saved_tensors(sslkit.pretrain("mae", packed, tmp_path / "run")), read_saved_tensors(uninterrupted)
    )


def test_a_pack_remembers_its_projection(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4 * 3 * 8 * 8).reshape(4, 3, 8, 8))
    packed = sslkit.pack(tmp_path / "a.npy", tmp_path / "packed", set=["data.axes=ZYX", "data.projection=max"])
    assert open_source(packed).read(0).min() == 128
    with pytest.raises(sslkit.InputError, match=r"packed with data\.projection = max"):
        open_source(packed, DecodeOptions(projection="mean"))


def test_nothing_is_overwritten_and_damage_is_named(images, test_images, tmp_path, monkeypatch):
    packed = sslkit.pack(images, tmp_path / "a")
    before = snapshot_directory(packed), snapshot_directory(test_images)
    sslkit.pack(images, packed)
    for data, out, options in [(test_images, packed, {}), (images, packed, {"side": 8}), (images, test_images, {})]:
        with pytest.raises(sslkit.InputError, match="holds"):
            sslkit.pack(data, out, **options)
    assert (snapshot_directory(packed), snapshot_directory(test_images)) == before
    (packed / "part-00000.bin").write_bytes(b"short")
    with pytest.raises(sslkit.InputError, match="is truncated"):
        open_source(packed)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(sslkit.InputError, match="GB free"):
        sslkit.pack(images, tmp_path / "b")


def test_a_waiting_run_prints_a_pack_command_that_works(images, tmp_path, capsys, monkeypatch):
    data = shutil.copytree(images, tmp_path / "it's $(here)")
    settings = build_tiny_settings("mae", resident=False, runtime__log_every=1, data__projection="max")
    monkeypatch.setattr("sslkit.pipeline.images.packing_advice.DATA_WAIT_THRESHOLD", 0)
    monkeypatch.chdir(tmp_path)
    sslkit.pretrain("mae", data, "run", set=settings)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "sslkit pack" in line]
    assert CliRunner().invoke(app, shlex.split(line)[1:]).exit_code == 0
    monkeypatch.setattr(directories.FileSource, "read", None)
    sslkit.pretrain("mae", "packed", "again", set=settings)
    assert "sslkit pack" not in capsys.readouterr().out
