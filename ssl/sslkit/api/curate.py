"""Removes near-duplicates from a dataset, and balances it."""

from torch import nn

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike, Overrides
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.files import PathLike, resolve_table_path
from sslkit.pipeline.collections import Collection
from sslkit.pipeline.curating import Curation, check_curation, curate_samples
from sslkit.pipeline.encoder_loading import build_encoder_references


@check_argument_types
@translate_runtime_errors()
def curate(
    encoder: PathLike | nn.Module,
    data: Data,
    out: PathLike | None = None,
    *,
    size: int | None = None,
    threshold: float | None = None,
    seed: int = 0,
    per_tile: bool = False,
    backbone: BackboneLike | None = None,
    set: Overrides = (),
) -> Curation:
    """List the samples to keep: one of each group of near-duplicates. No input file is changed.

    Args:
        encoder: A name that `load_encoder` takes, or a module.
        data: A path, a torch `Dataset` or a list of SMILES.
        out: A .csv file for the kept samples. A table of the dropped ones and a page are written beside it.
        size: The number of samples to keep, spread evenly over a hierarchy of clusters.
        threshold: The similarity of two aligned images from which they are duplicates. The default is 0.92.
        seed: Determines the clusters, and the choice within each.
        per_tile: For an encoder with a tile size: each tile is a sample.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        set: Changes to the encoder's `data.*` settings.

    Returns:
        `(kept, dropped)`, each as columns by name.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    (reference,) = build_encoder_references([encoder], backbone)
    path = resolve_table_path(out)
    context = get_distributed_context()
    collection = Collection.open(reference, data, per_tile, set, context)
    check_curation(collection, path, size, threshold)
    samples = collection.embed(context)
    return context.run_and_broadcast(lambda: curate_samples(collection, samples, path, size, threshold, seed))
