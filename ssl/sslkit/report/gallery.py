"""Illustrations of an encoder's features: neighbours, attention, patch PCA and a t-SNE map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from timm.layers import Attention
from torch import Tensor

from sslkit.data.images import standalone
from sslkit.data.sampler import sample_indices
from sslkit.data.skipping import SkippedSamples
from sslkit.data.sources import Source
from sslkit.encoders.encoder import Encoder, Preprocessing
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.encoders.readout import extract_feature_maps
from sslkit.encoders.vit_initialization import is_plain_vit
from sslkit.evaluation.features import Features, compute_features
from sslkit.evaluation.image_loading import load_images
from sslkit.evaluation.molecule_features import compute_graph_features
from sslkit.report.contact_sheet import denormalise_view
from sslkit.report.feature_map import compute_tsne
from sslkit.views.crops import resize_images

DISPLAYED_SAMPLE_COUNT = 6
NEIGHBOUR_COUNT = 5
_MAX_TILED_IMAGES = 16
_MAX_TILE_VALUES = 2**22  # of one image, since its tiles are in memory together
_MIN_TILES = 16
_THUMBNAIL_SIZE = 128
_MIN_MAP_SIZE = 4
_MAX_VIEW_ROWS = 6
_MOLECULES_SEARCHED = 5000  # among a few hundred, even the nearest would look unlike


@dataclass(frozen=True)
class Thumbnail:
    image: Image.Image
    caption: str = ""
    name: str = ""


@dataclass(frozen=True)
class Grid:
    title: str
    note: str
    rows: list[list[Thumbnail]]
    titles: tuple[str, ...] = ()  # of the rows
    are_drawings: bool = False  # which need more room than photographs


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str
    name: str


def _build_points(features: Tensor, labels: list[str], names: list[str]) -> list[Point]:
    positions = compute_tsne(features).tolist() if len(features) > 2 else []
    return [Point(x, y, label, name) for (x, y), label, name in zip(positions, labels, names, strict=False)]


def _build_neighbour_grid(features: Tensor, image: Callable[[int], Thumbnail], sample: str) -> Grid:
    directions = F.normalize(features, dim=1)
    cosines = (directions[:DISPLAYED_SAMPLE_COUNT] @ directions.T).fill_diagonal_(2)
    nearest = cosines.topk(min(NEIGHBOUR_COUNT + 1, len(directions))).indices.tolist()
    note = (
        f"Each row is {sample}, then the {NEIGHBOUR_COUNT} most like it among {len(directions):,}, by their features."
    )
    return Grid("Nearest neighbours", note, [list(map(image, row)) for row in nearest])


class MoleculeGallery:
    def __init__(
        self,
        encoder: MoleculeEncoder,
        source: Any,
        labels: list[str],
        count: int,
        device: torch.device,
        bands: Sequence[str] = (),
    ) -> None:
        indices = sample_indices(len(source), _MOLECULES_SEARCHED)
        self.features = Features.concatenate(compute_graph_features(encoder.to(device), source, indices)).values[0]
        self.labels = [labels[index] if labels else "" for index in indices]
        self.smiles = list(map(source.get_name, indices))
        self.mapped = count
        self.mapped_indices = indices[:count]

    def build_points(self) -> list[Point]:
        return _build_points(self.features[: self.mapped], self.labels, self.smiles)

    def build_grids(self) -> list[Grid]:
        from sslkit.data.molecules.drawing import draw_molecule

        def image(index: int) -> Thumbnail:
            return Thumbnail(draw_molecule(self.smiles[index]), self.labels[index], self.smiles[index])

        return [replace(_build_neighbour_grid(self.features, image, "a molecule"), are_drawings=True)]


class Gallery:
    """Up to `count` images of `source`, or as many tiles of a few of them."""

    def __init__(
        self,
        encoder: Encoder,
        source: Source,
        labels: list[str],
        count: int,
        device: torch.device,
        bands: Sequence[str] = (),
    ) -> None:
        self.mapped_indices = list[int]()
        self.encoder = encoder.to(device)
        self.preprocessing = encoder.spec.preprocessing
        indices = sample_indices(len(source), _MAX_TILED_IMAGES if self.preprocessing.tile else count)
        self.images = list[Thumbnail]()
        self._inputs = list[Tensor]()
        features = []
        skipped = SkippedSamples(source, len(source), quiet=True)
        max_tile_count = max(_MIN_TILES, _MAX_TILE_VALUES // (self.preprocessing.channels * self.preprocessing.size**2))
        tile_count = max(1, min(count // len(indices), max_tile_count))
        for images, origins in load_images(source, indices, self.preprocessing, device, skipped, max_tiles=tile_count):
            if self.preprocessing.tile:
                chosen = sample_indices(len(images), tile_count)
                images = images[chosen]
                origins = origins[chosen]
            features.append(compute_features([encoder], images, origins, self.preprocessing, device).values[0])
            self.mapped_indices += origins[:, 0].tolist()
            inputs = self.preprocessing.normalise(images)
            self._inputs += list(inputs[: DISPLAYED_SAMPLE_COUNT - len(self._inputs)].to(device))
            for image, index in zip(
                denormalise_view(inputs, self.preprocessing, bands), origins[:, 0].tolist(), strict=True
            ):
                image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
                self.images.append(
                    Thumbnail(image, labels[index] if labels else "", PurePath(source.get_name(index)).name)
                )
        self.features = torch.cat(features)

    def build_points(self) -> list[Point]:
        return _build_points(
            self.features, [image.caption for image in self.images], [image.name for image in self.images]
        )

    @torch.no_grad()
    def build_grids(self) -> list[Grid]:
        grids = [_build_neighbour_grid(self.features, self.images.__getitem__, "an image")]
        inputs = torch.stack(self._inputs)
        originals = self.images[:DISPLAYED_SAMPLE_COUNT]
        model: Any = self.encoder.model
        if is_plain_vit(model) and isinstance(getattr(model.blocks[-1], "attn", None), Attention):
            note = "Where the last block looks, as the mean of its heads. Brighter is more."
            heat = _compute_attention(model, inputs)[:, None].pow(inputs.new_tensor([0.5, 1, 3])[:, None, None])
            grids.append(Grid("Attention", note, [originals, _to_thumbnails(heat)]))
        if (
            hasattr(model, "forward_intermediates")
            and (last := extract_feature_maps(self.encoder, inputs, 1)[0]).shape[2] >= _MIN_MAP_SIZE
        ):
            note = (
                "The first three principal components of the last feature map, as colours. Like parts share a colour."
            )
            grids.append(Grid("Patch PCA", note, [originals, _to_thumbnails(_compute_principal_components(last))]))
        return grids


def draw_image(source: Source, preprocessing: Preprocessing, index: int) -> Thumbnail:
    """Resized to a square, and not cropped, so that copies show their differences."""
    pixels = preprocessing.convert(source.open_raster(index, _THUMBNAIL_SIZE).read_sample())
    bounds = standalone.compute_bounds(pixels, preprocessing.model_dump()["levels"])
    scaled = torch.from_numpy(standalone.scale_intensities(pixels, *bounds, preprocessing.mean)).permute(2, 0, 1)
    size = min(_THUMBNAIL_SIZE, *pixels.shape[:2])
    (image,) = denormalise_view(preprocessing.normalise(resize_images(scaled[None], (size, size))), preprocessing)
    return Thumbnail(image, PurePath(source.get_name(index)).name, source.get_name(index))


def _to_thumbnails(colours: Tensor) -> list[Thumbnail]:
    return [Thumbnail(Image.fromarray(pixels)) for pixels in (255 * colours).byte().permute(0, 2, 3, 1).cpu().numpy()]


def _compute_attention(vit: Any, inputs: Tensor) -> Tensor:
    """(N, rows, columns) in [0, 1]: from the class token if that is pooled, or else from all patches."""
    layer = vit.blocks[-1].attn
    seen = list[Tensor]()
    prefix = vit.num_prefix_tokens
    was_fused = layer.fused_attn
    layer.fused_attn = False
    with layer.attn_drop.register_forward_hook(lambda module, arguments, weights: seen.append(weights.mean(1))):
        vit(inputs)
    layer.fused_attn = was_fused
    weights = (seen[0][:, :1] if vit.global_pool == "token" else seen[0][:, prefix:]).mean(1)[:, prefix:]
    return (weights / weights.amax(1, keepdim=True)).unflatten(1, vit.patch_embed.grid_size)


def _compute_principal_components(features: Tensor) -> Tensor:
    rows = features.permute(0, 2, 3, 1).flatten(0, 2)
    leading = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).U[:, :3]
    colours = (0.5 + leading / (4 * leading.std(0))).clamp(0, 1)
    return colours.view(len(features), *features.shape[2:], -1).permute(0, 3, 1, 2)


def build_view_grid(title: str, note: str, rows: dict[str, list[Image.Image]]) -> Grid:
    titles = tuple(rows)[:_MAX_VIEW_ROWS]
    return Grid(title, note, [list(map(Thumbnail, rows[row_title])) for row_title in titles], titles)
