"""Chooses the samples that are most worth labelling."""

from collections.abc import Sequence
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
from sslkit.pipeline.sample_queries import find_labelled_rows, select_samples


@check_argument_types
@translate_runtime_errors()
def select(
    encoder: PathLike | nn.Module,
    data: Data,
    out: PathLike | None = None,
    *,
    count: int,
    target: str | Sequence[str] | None = None,
    labelled: Data | None = None,
    seed: int = 0,
    per_tile: bool = False,
    backbone: BackboneLike | None = None,
    set: Overrides = (),
) -> dict[str, list[Any]]:
    """Choose a typical sample from each region of the data that no label covers yet.

    Args:
        encoder: A name that `load_encoder` takes, or a module.
        data: A path, a torch `Dataset` or a list of SMILES.
        out: A .csv file to write. Without it, the samples are printed.
        count: The number of samples to choose.
        target: The column or columns whose values mark labelled rows of `data`. The default is `label`.
        labelled: Other data, all of which is labelled already.
        seed: Determines the clusters.
        per_tile: For an encoder with a tile size: each tile is a sample.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        set: Changes to the encoder's `data.*` settings.

    Returns:
        Columns by name, the most representative sample first.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    (reference,) = build_encoder_references([encoder], backbone)
    path = resolve_table_path(out)
    context = get_distributed_context()
    collection = Collection.open(reference, data, per_tile, set, context)
    source = collection.source
    is_labelled = find_labelled_rows(source, target, count)
    other = None if labelled is None else Collection.open(collection.encoder, labelled, per_tile, (), context)
    check_not_an_input(path, source, other and other.source)
    samples = collection.embed(context)
    others = other.embed(context) if other else None
    return context.run_and_broadcast(lambda: select_samples(source, samples, is_labelled, others, count, seed, path))
