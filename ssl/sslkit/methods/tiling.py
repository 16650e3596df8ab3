"""What context prediction and jigsaw share: each view is cut into patches, which are encoded one by one."""

from typing import Any

from pydantic import Field
from torch import Tensor

from sslkit.methods import Backbone, Settings, ViewBatch, Workload
from sslkit.settings import Fraction
from sslkit.views.tiles import drop_colour, extract_tiles, standardise_patches


class TilingSettings(Settings):
    grid: int = Field(3, ge=2, le=8)  # each view is cut into grid x grid cells, with one patch in each
    patch_share: float = Field(2 / 3, gt=0, le=1)  # relative to a cell's size; the rest is gap and jitter
    colour_dropping: Fraction = 1.0
    standardise_patches: bool = True
    strangers: bool = False  # also ask about patches from another image


def encode_patches(backbone: Backbone, group: ViewBatch, settings: TilingSettings) -> Tensor:
    """(N, V, patches, width), in reading order."""
    size = backbone.round_image_size(settings.patch_share * (group.inputs.shape[2] // settings.grid))
    patches = drop_colour(extract_tiles(group, settings.grid, size), settings.colour_dropping)
    if settings.standardise_patches:
        patches = standardise_patches(patches)
    return backbone(patches).unflatten(1, (group.count, -1))


def fit_tiling_settings(workload: Workload) -> dict[str, Any]:
    if not workload.is_short:
        return {"method": {"hidden_widths": [workload.head_width]}}
    # Layout alone rewards edges and nothing else, which leaves little to learn from images with no up or down.
    # Detecting patches from other images rewards colour and texture, so most patches keep theirs.
    method = {"strangers": True, "colour_dropping": 0.2, "standardise_patches": False}
    return {
        "method": method | {"hidden_widths": [workload.head_width], "grid": 2, "patch_share": 0.9},
        "views": {"global": {"size": 1.25 * workload.shrink, "scale": [0.4, 1], "flip": 0.5}},
    }
