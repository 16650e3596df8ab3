"""Finds the samples that are most like a query."""

from typing import Any

from torch import nn

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike, Overrides
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.files import PathLike, resolve_table_path
from sslkit.pipeline.collections import Collection
from sslkit.pipeline.encoder_loading import build_encoder_references
from sslkit.pipeline.sample_queries import search_samples


@check_argument_types
@translate_runtime_errors()
def search(
    encoder: PathLike | nn.Module,
    data: Data,
    out: PathLike | None = None,
    *,
    query: Data,
    count: int = 10,
    per_tile: bool = False,
    backbone: BackboneLike | None = None,
    set: Overrides = (),
) -> dict[str, list[Any]]:
    """List each query's nearest neighbours, by the cosine of their features.

    Args:
        encoder: A name that `load_encoder` takes, or a module.
        data: A path, a torch `Dataset` or a list of SMILES.
        out: A .csv file to write. Without it, the neighbours are printed.
        query: One image file or SMILES string, or any data of several.
        count: The number of neighbours for each query.
        per_tile: For an encoder with a tile size: each tile is a sample.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        set: Changes to the encoder's `data.*` settings.

    Returns:
        Columns by name, with `query`, `rank` and `similarity` among them.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    (reference,) = build_encoder_references([encoder], backbone)
    path = resolve_table_path(out)
    context = get_distributed_context()
    collection = Collection.open(reference, data, per_tile, set, context)
    queries = collection.open_queries(query, count, context)
    check_not_an_input(path, collection.source, queries.source)
    embedded_queries = queries.embed(context)
    samples = collection.embed(context)
    return context.run_and_broadcast(
        lambda: search_samples(collection.source, samples, queries.source, embedded_queries, count, path)
    )
