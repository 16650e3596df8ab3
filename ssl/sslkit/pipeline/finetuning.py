"""Splits labelled data for fine-tuning, and scores the fine-tuned model."""

import os
from dataclasses import replace
from functools import cache, partial
from json import dumps
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sslkit.config.evaluation import EvaluationConfig
from sslkit.config.schema import ConfigTree, merge_configs
from sslkit.data.labels.targets import Targets, check_learnable, respect_bounds
from sslkit.data.sampler import sample_indices
from sslkit.data.sources import Data, Source, compute_stamp
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.joined_encoder import JoinedEncoder
from sslkit.errors import InputError
from sslkit.evaluation.metrics import Predictions
from sslkit.evaluation.results import EncoderResult, EvaluationResult
from sslkit.evaluation.scores import Json
from sslkit.export.native_export import serialise_encoder
from sslkit.files import PathLike, check_no_other_files, write_files, write_text
from sslkit.pipeline.embedding import compute_embeddings
from sslkit.pipeline.encoder_loading import load_initial_encoder, load_molecule_network, resolve_encoder
from sslkit.pipeline.finetuning_data import FinetuningData, FinetuningRequest, HeldOutData, Labels
from sslkit.pipeline.modalities import detect_modality
from sslkit.pipeline.modality import AnyEncoder, Modality
from sslkit.pipeline.predicting import open_for_head
from sslkit.pipeline.predictors import read_checkpoint_head
from sslkit.pipeline.preparation import prepare_run
from sslkit.pipeline.reporting import write_final_report
from sslkit.pipeline.runner import run_training
from sslkit.pipeline.scoring import build_probe_result
from sslkit.prediction.calibration import Calibration, to_values
from sslkit.prediction.head import Head
from sslkit.prediction.models import Ensemble
from sslkit.prediction.novelty import NoveltyDetector
from sslkit.prediction.storage import serialise_head
from sslkit.report.gallery import Grid
from sslkit.training.run_directory import RUN_FORMAT_VERSION, RunDirectory

_NOVELTY_SAMPLE_COUNT = 1500


def prepare_finetuning(
    user_config: ConfigTree,
    train: Data,
    test: Data | None,
    evaluation_config: EvaluationConfig,
    all_labels: bool,
    run: RunDirectory,
    context: DistributedContext,
) -> FinetuningData:
    if user_config["method"]["name"] != "finetune" or user_config.get("subset"):
        raise InputError("A recipe for finetune has `method: finetune`, and no subset.")
    if all_labels and (test is not None or evaluation_config.group or evaluation_config.split):
        raise InputError("--all-labels holds nothing out, so --test, --group and --split do not apply.")
    config = context.run_and_broadcast(run.read_config)
    modality = detect_modality(user_config, train)
    # A resumed run has a copy of its initial encoder, whose source may have moved.
    start = None
    if config:
        start = load_initial_encoder(run.path)
    elif user_config.get("init"):
        start = modality.load_initial_encoder(user_config)
    # Features trained for one quantity may legitimately have rank 1.
    user_config = merge_configs({"runtime": {"stop_on_collapse": False}}, user_config)
    data = [train] if test is None else [train, test]
    request = FinetuningRequest(user_config, data, evaluation_config, all_labels, start, config)
    return modality.prepare_mask_finetuning(request, context) or _prepare_sample_labels(modality, request, context)


def _prepare_sample_labels(
    modality: Modality, request: FinetuningRequest, context: DistributedContext
) -> FinetuningData:
    config = request.saved_config
    if request.evaluation_config.task == "segmentation" or request.evaluation_config.ignore is not None:
        raise InputError("Segmentation and --ignore need a --train that holds the directories images and masks.")
    sources = modality.open_finetuning_data(request, context)
    format_version = config["run"]["format_version"] if config else RUN_FORMAT_VERSION
    labelled = modality.labelled_type(sources, request.evaluation_config, format_version)
    usable, hashes = zip(
        *context.run_and_broadcast(lambda: [_hash_readable_samples(modality, split) for split in labelled.sources]),
        strict=True,
    )
    train_rows = np.arange(len(usable[0]))
    held_out = None
    if not request.all_labels:
        splits = context.run_and_broadcast(
            lambda: labelled.split(usable, hashes, request.selected_on, single_pass=True)
        )
        train_rows, test_rows = (rows.numpy() for rows in splits.pairs[0])
        tested = usable[-1][test_rows]
        test_targets = labelled.targets[-1][torch.from_numpy(tested)]
        held_out = HeldOutData(
            splits,
            partial(_score_samples, labelled.sources[-1].select_subset(tested), test_targets),
            score_baselines=cache(lambda: labelled.score_baselines(splits, ["finetuned"])),
        )

    trained = usable[0][train_rows]
    targets = labelled.targets[0][torch.from_numpy(trained)]
    check_learnable(targets, targets, f"the training part of {sources[0].location}")
    settings, values = _standardise_targets(targets)
    source = labelled.sources[0].select_subset(trained)
    chosen = labelled.rows[0].numpy()[trained]
    identity = sources[0].fingerprint.encode(), chosen.tobytes(), targets.values.numpy().tobytes()
    source.fingerprint = compute_stamp([], *identity)[:16]
    user_config = merge_configs(request.user_config, {"method": settings})
    labels = Labels(values, hashes[0][train_rows].tolist())
    return FinetuningData(user_config, source, labels, request.initial_encoder, held_out)


def _hash_readable_samples(modality: Modality, source: Source) -> tuple[np.ndarray, np.ndarray]:
    """The readable samples, and a hash of each."""
    hashes = modality.hash_samples(source)
    return np.array(list(hashes), np.int64), np.array(list(hashes.values()), np.int64)


def _standardise_targets(targets: Targets) -> tuple[ConfigTree, Tensor]:
    """The head's settings, and what it is to learn."""
    settings = {"task": targets.task, "names": targets.names}
    values = targets.values
    if targets.task != "regression":
        return settings, values
    # Rounded, so that a resume on another processor finds the settings that were saved.
    mean, spread = (
        [float(f"{value:.10g}") for value in statistic(values.numpy(), axis=0)] for statistic in (np.nanmean, np.nanstd)
    )
    values = (values - values.new_tensor(mean)) / values.new_tensor(spread)
    if targets.censoring is not None:
        values = torch.stack([values, targets.censoring.double()], dim=2)
    return settings | {"mean": mean, "spread": spread, "log": targets.is_log}, values


def get_init_setting(encoder: PathLike) -> str | None:
    if not isinstance(encoder, str | os.PathLike):
        raise InputError("A run names where it started, so finetune takes a directory or a name. Export the encoder.")
    return None if encoder == "scratch" else os.fspath(encoder)


def _compute_head_inputs(encoder: AnyEncoder, head: Head, source: Source, context: DistributedContext) -> Tensor:
    encoder, source = open_for_head(encoder, head, source, False, (), context)
    return torch.from_numpy(compute_embeddings(encoder, source, context, head.readout).features).to(context.device)


def _score_samples(
    source: Source, targets: Targets, encoder: AnyEncoder, head: Head, context: DistributedContext
) -> tuple[Predictions, Calibration]:
    features = _compute_head_inputs(encoder, head, source, context)
    logits = head.compute_logits(features).cpu()
    if len(logits) < len(targets):
        raise InputError(f"The model cannot take {len(targets) - len(logits)} of the test images. Remove those.")
    predictions = Predictions.from_scores(targets, [to_values(head.task, logits)], are_probabilities=True)
    return predictions, Calibration.fit(
        head.task,
        respect_bounds(logits, targets.values, targets.censoring),
        targets.values,
        head.compute_spread(features),
    )


def _score_and_calibrate(
    encoder: AnyEncoder,
    head: Head,
    data: FinetuningData,
    scores_path: Path,
    context: DistributedContext,
    baseline: bool,
) -> tuple[Json, Head]:
    """Write any scores. The returned head is calibrated on the first process."""
    held_out = data.held_out
    scored = held_out.score(encoder, head, context) if held_out else None
    if head.task != "segmentation":
        sample = data.train.select_subset(np.sort(sample_indices(len(data.train), _NOVELTY_SAMPLE_COUNT)))
        head = replace(head, novelty=NoveltyDetector.fit(_compute_head_inputs(encoder, head, sample, context)))

    def write_scores() -> Json:
        if not (scored and held_out):
            return {}
        splits = held_out.splits
        baselines = held_out.score_baselines() if baseline else {}
        entries = [EncoderResult({"finetuned": scored[0]}, {"finetuned": {}}), *baselines.values()]
        references = {name: index for index, name in enumerate(baselines, 1)}
        result = build_probe_result(
            EvaluationResult(entries, splits.test_groups, splits.group_names, splits.metadata, references), 0, None
        )
        write_text(scores_path, dumps(result, indent=2) + "\n")
        return result

    return context.run_and_broadcast(write_scores), replace(head, calibration=scored[1] if scored else None)


def run_finetuning(run: RunDirectory, data: FinetuningData, baseline: bool, context: DistributedContext) -> Json:
    """Train, score, and write the head and the report. Without held-out labels, there are no scores."""
    setup = prepare_run(data.user_config, data.train, None, run, context, context.hardware, data.initial_encoder)
    run_training(setup, run, context, data.labels)
    encoder = resolve_encoder(run.path)
    head = _read_trained_head(run, context)
    result, head = _score_and_calibrate(encoder, head, data, run.scores_path, context, baseline)
    context.run_and_broadcast(lambda: write_files(run.path, serialise_head(head)))

    def draw_predictions() -> list[Grid]:
        return data.held_out.draw(encoder, head, context.device) if data.held_out else []

    if setup.recipe.runtime.report:
        context.run_and_broadcast(lambda: write_final_report(run, setup, context.as_single_process(), draw_predictions))
    return result


def _read_trained_head(run: RunDirectory, context: DistributedContext) -> Head:
    head = read_checkpoint_head(run.path, context.device)
    assert head is not None
    return head


def list_member_runs(directory: Path, count: int, user_config: ConfigTree, train: Data) -> list[RunDirectory]:
    """The runs that `finetune` trains: `directory` itself, or an ensemble's members in it."""
    if count == 1:
        return [RunDirectory(directory)]
    if count < 1 or detect_modality(user_config, train).name != "molecules":
        raise InputError(f"--ensemble is for molecules, and must be at least 1. It is {count}.")
    is_ensemble = (directory / "member-1").is_dir()
    check_no_other_files(directory, [path.name for path in directory.glob("*")] if is_ensemble else ["slurm"])
    return [RunDirectory(directory / f"member-{number}") for number in range(1, count + 1)]


def run_ensemble(
    directory: Path, runs: list[RunDirectory], data: FinetuningData, baseline: bool, context: DistributedContext
) -> Json:
    """Members differ in their seed. `directory` becomes their joint predictor."""
    for offset, run in enumerate(runs):
        user_config = merge_configs(
            {"runtime": {"report": False}}, data.user_config, {"seed": data.user_config.get("seed", 0) + offset}
        )
        run_finetuning(run, replace(data, user_config=user_config), False, context)
    encoder = JoinedEncoder.join([load_molecule_network(run.path) for run in runs])
    heads = [_read_trained_head(run, context) for run in runs]
    head = replace(heads[0], model=Ensemble([member.model for member in heads]))
    result, head = _score_and_calibrate(encoder, head, data, RunDirectory(directory).scores_path, context, baseline)
    context.run_and_broadcast(lambda: write_files(directory, serialise_encoder(encoder) | serialise_head(head)))
    return result
