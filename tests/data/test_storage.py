import errno
import shutil
from pathlib import Path

import pytest

import sslkit
from fault_injection import fail_reads
from sslkit.data import storage
from sslkit.data.images.decode_options import DecodeError
from sslkit.data.opening import open_source
from sslkit.errors import StorageUnavailableError
from sslkit.training.run_directory import RunDirectory
from support import assert_identical, build_tiny_settings, get_newest_step, read_directory_contents, read_saved_tensors


@pytest.fixture(autouse=True)
def no_retry_delays(monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(Path, "read_bytes", Path.read_bytes)  # so that it is put back


def test_a_brief_fault_is_retried(images):
    expected = read_directory_contents(open_source(images))
    faults = [errno.EIO, errno.ESTALE]
    read = Path.read_bytes

    def flaky(path):
        if faults:
            raise OSError(faults.pop(), "fault")
        return read(path)

    Path.read_bytes = flaky
    assert read_directory_contents(open_source(images)) == expected


def test_a_deleted_file_is_unreadable_and_a_lost_directory_is_an_outage(images, tmp_path):
    source = open_source(shutil.copytree(images, tmp_path / "mount"))
    packed = open_source(sslkit.pack(images, tmp_path / "mount/packed"))
    (tmp_path / "mount/across/000.png").unlink()
    with pytest.raises(DecodeError, match="No such file"):
        source.read(0)
    (tmp_path / "mount").rename(tmp_path / "gone")
    for reader in (source, packed):
        with pytest.raises(StorageUnavailableError, match="2 retries"):
            reader.read(1)


@pytest.mark.parametrize("failing", ["training", "validation"])
def test_an_outage_saves_stops_and_replaces_no_image(failing, images, test_images, tmp_path, monkeypatch, capsys):
    settings = build_tiny_settings("simclr", steps=6, resident=False, runtime__log_every=1, runtime__evaluations=6)
    uninterrupted = sslkit.pretrain("simclr", images, tmp_path / "straight", set=settings)
    log = RunDirectory.append_metrics

    def log_then_fail(run, row):
        log(run, row)
        if row["step"] == 2:
            fail_reads(images if failing == "training" else test_images)

    with monkeypatch.context() as patch, pytest.raises(sslkit.Stopped, match=r"Input/output error.*saved at step"):
        patch.setattr(Path, "read_bytes", Path.read_bytes)
        patch.setattr(RunDirectory, "append_metrics", log_then_fail)
        sslkit.pretrain("simclr", images, tmp_path / "run", val=test_images, set=settings)
    assert 2 < get_newest_step(RunDirectory(tmp_path / "run")) < 6 and "skipping" not in capsys.readouterr().err
    assert_identical(
        read_saved_tensors(sslkit.pretrain("simclr", images, tmp_path / "run")), read_saved_tensors(uninterrupted)
    )
