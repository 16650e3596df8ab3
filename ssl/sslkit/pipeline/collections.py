"""Samples with their features, for `curate`, `select` and `search`."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sslkit.config.loader import Overrides
from sslkit.data.sources import Data, Source
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.readout import Readout
from sslkit.errors import InputError
from sslkit.pipeline.embedding import prepare_embedding
from sslkit.pipeline.encoder_loading import EncoderLike
from sslkit.pipeline.modalities import get_encoder_modality
from sslkit.pipeline.modality import AnyEncoder, Modality


@dataclass(frozen=True)
class EmbeddedSamples:
    indices: np.ndarray  # of the readable samples
    features: Tensor  # on the device. They may be overwritten
    unreadable: dict[int, str]


@dataclass(frozen=True)
class Collection:
    encoder: AnyEncoder
    source: Source

    @staticmethod
    def open(
        encoder: EncoderLike, data: Data, per_tile: bool, overrides: Overrides, context: DistributedContext
    ) -> "Collection":
        collection = Collection(*prepare_embedding(encoder, data, per_tile, Readout(), overrides, context))
        if not per_tile:
            return collection
        tiles = context.run_and_broadcast(lambda: collection.modality.list_tiles(collection.encoder, collection.source))
        return replace(collection, source=tiles)

    def open_queries(self, query: Data, count: int, context: DistributedContext) -> "Collection":
        if count < 1:
            raise InputError(f"--count must be at least 1, not {count}.")
        return Collection.open(self.encoder, self.modality.parse_query(query), False, (), context)

    @property
    def modality(self) -> Modality:
        return get_encoder_modality(self.encoder)

    def embed(self, context: DistributedContext) -> EmbeddedSamples:
        """Every process takes a part. The result is empty except on the first."""
        features = self.modality.load_or_extract_features(self.encoder, self.source, context)
        if not features:
            return EmbeddedSamples(np.zeros(0, np.int64), torch.zeros(0), {})
        return EmbeddedSamples(features.origins[:, 0], features.values[0].to(context.device), features.unreadable)
