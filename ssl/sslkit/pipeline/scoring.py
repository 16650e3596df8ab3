"""Scores encoders on labelled data."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from sslkit.config.evaluation import EvaluationConfig
from sslkit.console import logger
from sslkit.data.output_guard import check_not_an_input
from sslkit.data.sources import Data
from sslkit.distributed.context import DistributedContext, get_distributed_context
from sslkit.evaluation.results import EvaluationResult
from sslkit.evaluation.scores import Json
from sslkit.pipeline.encoder_loading import EncoderLike, load_initial_encoder, resolve_encoder
from sslkit.pipeline.modalities import get_encoder_modality
from sslkit.pipeline.modality import AnyEncoder, Evaluator
from sslkit.pipeline.predictors import write_predictor
from sslkit.report.score_tables import format_probe_result

RESULT_FORMAT_VERSION = 1


def open_evaluator(
    encoders: Sequence[EncoderLike],
    train: Data,
    test: Data | None,
    evaluation_config: EvaluationConfig,
    context: DistributedContext,
) -> Evaluator:
    loaded = list(map(resolve_encoder, encoders))
    data = [train] if test is None else [train, test]
    return get_encoder_modality(loaded[0]).open_evaluator(loaded, data, evaluation_config, context)


def score_encoder(
    encoder: EncoderLike,
    initial: AnyEncoder | None,
    train: Data,
    test: Data | None,
    evaluation_config: EvaluationConfig,
    baseline: bool = True,
    output: Path | None = None,
    predictor_directory: Path | None = None,
) -> Json:
    """Print and return `encoder`'s scores, beside those of the `initial` one. `output` must not be an input."""
    context = get_distributed_context()
    encoders = [encoder, initial] if initial else [encoder]
    evaluator = open_evaluator(encoders, train, test, evaluation_config, context)
    check_not_an_input(output, encoder, *evaluator.sources)
    if predictor_directory:
        evaluator.request_head()
    evaluation_result = evaluator.run(int(baseline), context)

    def summarise() -> Json:
        assert evaluation_result is not None
        return build_probe_result(evaluation_result, 0, len(encoders) if baseline else None, 1 if initial else None)

    result = context.run_and_broadcast(summarise) | evaluation_config.readout.model_dump()
    logger.info(format_probe_result(result))

    def save(directory: Path) -> None:
        head = evaluation_result.entries[0].head if evaluation_result else None
        assert head is not None
        fitted_encoder = evaluator.get_encoder(0)
        channels = get_encoder_modality(fitted_encoder).count_raster_channels(fitted_encoder, evaluator.sources[0])
        write_predictor(directory, fitted_encoder, replace(head, raster_channels=channels))

    if predictor_directory:
        context.run_and_broadcast(lambda: save(predictor_directory))
    return result


def append_initial_encoders(encoders: list[AnyEncoder], names: Sequence[EncoderLike]) -> list[int | None]:
    """Append the encoder that each named run started from. Returns their indices, and None for a run from scratch."""
    indices: list[int | None] = []
    for name in names:
        initial = load_initial_encoder(name)
        indices.append(len(encoders) if initial else None)
        encoders += [initial] if initial else []
    return indices


def build_probe_result(
    result: EvaluationResult, entry_index: int, baseline: int | None, initial: int | None = None
) -> Json:
    references = ({"source": initial} if initial else {}) | result.references
    baselines = ({"random_init": baseline} if baseline else {}) | references
    return {
        "format_version": RESULT_FORMAT_VERSION,
        "probes": list(result.entries[entry_index].predictions),
        **result.summarise_scores(entry_index),
        "baselines": {name: result.summarise_scores(index) for name, index in baselines.items()},
        "over_untrained": result.estimate_differences(entry_index, baseline) if baseline else {},
        **{f"over_{name}": result.estimate_differences(entry_index, index) for name, index in references.items()},
        **result.metadata,
    }


def build_comparison(result: EvaluationResult | None, names: list[str]) -> Json:
    assert result is not None
    differences: Json = {name: {} for name in names}
    for index, other in permutations(range(len(names)), 2):
        differences[names[index]][names[other]] = result.estimate_differences(index, other)
    scores = {name: result.summarise_scores(entry_index) for entry_index, name in enumerate(names)}
    return result.metadata | {
        "probes": list(result.entries[0].predictions),
        "scores": scores,
        "differences": differences,
    }
