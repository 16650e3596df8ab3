"""Turns images or molecules into feature vectors."""

from collections.abc import Sequence

from torch import nn

from sslkit.argument_types import check_argument_types
from sslkit.config.loader import BackboneLike, Overrides
from sslkit.config.schema import validate_settings
from sslkit.console import logger
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.context import get_distributed_context
from sslkit.distributed.runtime_errors import translate_runtime_errors
from sslkit.encoders.readout import Readout
from sslkit.export.feature_files import check_suffix, check_text_fits, write_features
from sslkit.files import PathLike, resolve_output_path
from sslkit.pipeline.embedding import Embeddings, compute_embeddings, prepare_embedding
from sslkit.pipeline.encoder_loading import build_encoder_references
from sslkit.pipeline.profiles import Pooling


@check_argument_types
@translate_runtime_errors()
def embed(
    encoder: PathLike | nn.Module,
    data: Data,
    out: PathLike | None = None,
    *,
    per_tile: bool = False,
    group: str | Sequence[str] | None = None,
    batch: str | None = None,
    control: str | None = None,
    features: str = "pooled",
    blocks: int = 1,
    backbone: BackboneLike | None = None,
    set: Overrides = (),
) -> Embeddings:
    """Compute the features of every readable sample.

    Args:
        encoder: A name that `load_encoder` takes, or a module.
        data: A path, a torch `Dataset` or a list of SMILES.
        out: An .npz, .parquet or .csv file to write.
        per_tile: For an encoder with a tile size: a row per tile, instead of their mean, with its map coordinates.
        group: The column or columns whose samples are averaged into one row, such as `["plate", "well"]`.
        batch: The column within whose values `control` applies, such as `"plate"`.
        control: `COLUMN=VALUE`. Features are standardised by those samples' mean and standard deviation.
        features: `pooled`, `class`, `patches` or `class+patches`.
        blocks: The number of last blocks whose features are joined.
        backbone: The architecture of a checkpoint file, or the import path or module of a run's own backbone.
        set: Changes to the encoder's `data.*` settings.

    Returns:
        `(features, paths)`, with a table's other columns in its attribute `columns`.

    Raises:
        InputError: If a path, setting or file cannot be used.
    """
    (reference,) = build_encoder_references([encoder], backbone)
    path = None if out is None else resolve_output_path(out, directory=False)
    if path:
        check_suffix(path)
    context = get_distributed_context()
    readout = validate_settings(Readout, {"features": features, "blocks": blocks})
    loaded, source = prepare_embedding(reference, data, per_tile, readout, set, context)
    check_not_an_input(path, source, reference)
    if path and source.table is not None:
        check_text_fits(path, source.table)
    pooling = Pooling.create(source, group, batch, control)
    result = pooling.apply(compute_embeddings(loaded, source, context, readout, per_tile))
    if path:
        context.run_and_broadcast(lambda: write_features(path, *result, result.columns, result.name_column))
        logger.info(f"Wrote {len(result.paths):,} x {result.features.shape[1]} features to {path}")
    return result
