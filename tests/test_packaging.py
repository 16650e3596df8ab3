import os
import subprocess
import sys
import zipfile

import pytest

from support import REPOSITORY


@pytest.mark.slow
@pytest.mark.extended
def test_a_wheel_built_from_the_sdist_runs_a_named_recipe(tmp_path, images):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, REPOSITORY]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    shipped = {path.name for path in (tmp_path / "site/sslkit/shipped_files/recipes").iterdir()}
    assert shipped == {path.name for path in (REPOSITORY / "recipes").iterdir()}

    script = f"""
import sslkit
assert sslkit.__file__.startswith({str(tmp_path)!r})
sslkit.pretrain("simclr-cifar10", {str(images)!r}, "run", steps=1, batch_size=4)
from sslkit.config.suites import read_suite
assert read_suite("camvid", None, ())["camvid"].ignore == ("11",)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
    assert list((tmp_path / "run/checkpoints").iterdir())
    assert (tmp_path / "run/report.html").exists()
