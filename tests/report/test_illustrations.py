import re

import numpy as np
import pytest
import torch
from PIL import Image

import sslkit
from sslkit.data.images.input_spec import InputSpec
from sslkit.report.column_maps import compute_neighbour_agreement
from sslkit.report.contact_sheet import choose_display_channels
from support import write_shapes


def build_spec(count, names=()):
    return InputSpec(mean=(0,) * count, std=(1,) * count, reading={"channels": names, "bands": ()})


def test_true_colour_is_the_default_where_it_is_known():
    assert choose_display_channels(build_spec(13)) == [3, 2, 1]
    assert choose_display_channels(build_spec(4, ("B02", "B03", "B04", "B08"))) == [2, 1, 0]
    assert choose_display_channels(build_spec(2)) == [0, 1]
    assert choose_display_channels(build_spec(3, ("dapi", "gfp", "cy5")), ["CY5", "0"]) == [2, 0]
    with pytest.raises(sslkit.InputError, match="0 to 1"):
        choose_display_channels(build_spec(2), ["2"])


def test_neighbour_agreement_tells_a_batch_effect_from_none():
    features = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    plates = torch.arange(400) % 4
    arguments = list(map(str, plates.tolist())), list(range(400))
    assert compute_neighbour_agreement(*arguments, features) == pytest.approx((0.25, 0.25), abs=0.03)
    assert compute_neighbour_agreement(*arguments, features + 9 * torch.eye(8)[plates])[0] == 1


def test_a_report_has_a_map_per_column_and_predicted_against_measured_values(molecule_run, molecules, tmp_path):
    options = {"train": molecules, "target": "size", "colour": ["size", "label"]}
    page = sslkit.report(molecule_run, out=tmp_path / "page.html", **options).read_text()
    assert page.count('<svg class="map"') == 3
    assert re.search(r"\d+% of a sample&#39;s nearest neighbours have its label", page)
    assert page.count('fill-opacity=".5"') >= 10


def test_masks_are_drawn_over_their_images(run, tmp_path):
    shapes = write_shapes(tmp_path / "shapes")
    page = sslkit.report(run, train=shapes, test=write_shapes(tmp_path / "test", seed=1), out=tmp_path / "page.html")
    assert ">predicted</div>" in page.read_text()
    for name, data in (("masked", shapes), ("plain", shapes / "images")):
        sslkit.preview("simclr", data, tmp_path / f"{name}.png", bands="2,1,0")
    masked, plain = (np.asarray(Image.open(tmp_path / f"{name}.png")) for name in ("masked", "plain"))
    assert masked.shape[1] > plain.shape[1]
    red, _, blue = plain[20:, 4:110].reshape(-1, 3).T.astype(int)
    assert (blue - red).max() > 100 > (red - blue).max()
