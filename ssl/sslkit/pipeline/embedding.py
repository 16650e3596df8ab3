"""Extracts features, with each sample's name and columns."""

from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sslkit.config.loader import Overrides
from sslkit.data.images.georeference import read_georeference
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.encoder import Encoder
from sslkit.encoders.readout import Readout
from sslkit.export.feature_files import Columns
from sslkit.pipeline.encoder_loading import EncoderLike, resolve_encoder
from sslkit.pipeline.modalities import get_encoder_modality
from sslkit.pipeline.modality import AnyEncoder


class _Rows(NamedTuple):
    features: np.ndarray  # (N, D) float32
    paths: list[str]  # for a Dataset, each item's index; for molecules, their SMILES


class Embeddings(_Rows):
    columns: Columns  # a table's other columns, each tile's position, and each molecule's line
    name_column: str  # the header of `paths` in a table


def prepare_embedding(
    encoder: EncoderLike,
    data: Data,
    per_tile: bool,
    readout: Readout,
    overrides: Overrides,
    context: DistributedContext,
) -> tuple[AnyEncoder, Source]:
    loaded = resolve_encoder(encoder)
    return get_encoder_modality(loaded).open_for_embedding(loaded, data, readout, per_tile, overrides, context)


def compute_embeddings(
    encoder: AnyEncoder,
    source: Source,
    context: DistributedContext,
    readout: Readout,
    per_tile: bool = False,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> Embeddings:
    """With `reduce`, the result holds what it makes of the features, which are then never all in memory."""
    on_main = get_encoder_modality(encoder).extract_features(encoder, source, readout, per_tile, context, reduce)
    features = context.run_and_broadcast(lambda: on_main)
    assert features is not None
    result = Embeddings(features.values[0].numpy(), [source.get_name(index) for index in features.indices])
    result.name_column = source.name_column
    result.columns = source.table.take(features.indices).to_pydict() if source.columns and source.table else {}
    if per_tile:
        assert isinstance(encoder, Encoder) and encoder.spec.preprocessing.tile
        result.columns |= dict(zip(("tile_top", "tile_left"), features.origins[:, 1:3].T.tolist(), strict=True))
        result.columns |= _compute_map_coordinates(source, features.origins, encoder.spec.preprocessing.tile)
    return result


def _compute_map_coordinates(source: Source, origins: np.ndarray, tile: int) -> Columns:
    """Of each tile's centre, in its image's own CRS. Empty if no image is georeferenced."""
    rows: list[tuple[float | None, float | None, str | None]] = []
    for index, tiles in groupby(origins.tolist(), itemgetter(0)):
        georeference = read_georeference(source.get_path(index))
        crs = georeference.crs.to_string() if georeference and georeference.crs else None
        for _, top, left, _ in tiles:
            x, y = georeference.transform @ (left + tile / 2, top + tile / 2) if georeference else (None, None)
            rows.append((x, y, crs))
    if all(x is None for x, _, _ in rows):
        return {}
    return dict(zip(("tile_x", "tile_y", "crs"), map(list, zip(*rows, strict=True)), strict=True))
