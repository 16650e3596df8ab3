"""An offline demonstration on scikit-learn's digits: pretrain, probe, report, export."""

from sslkit.api.export import export
from sslkit.api.pretrain import pretrain
from sslkit.api.report import report
from sslkit.argument_types import check_argument_types
from sslkit.console import logger
from sslkit.files import PathLike, check_no_other_files, resolve_output_path
from sslkit.pipeline.demo import LABELS_PER_CLASS, compare_with_few_labels, write_digits
from sslkit.pipeline.encoder_loading import load_image_encoder
from sslkit.training.run_directory import RunDirectory

STEPS = 400
# Flips and small crops change a digit's class.
_SETTINGS = {"views.global.flip": 0, "views.global.scale": [0.6, 1.0], "method.temperature": 0.5}


@check_argument_types
def demo(out: PathLike = "sslkit-demo", *, duration: str | float | None = None) -> dict[str, float]:
    """Pretrain, probe, report and export on handwritten digits, offline.

    Args:
        out: A directory for the images, the run and the export.
        duration: A training time. By default it trains for a fixed number of steps, so a busy machine scores the same.

    Returns:
        The few-label accuracy of `pixels`, `untrained` and `pretrained` features.

    Raises:
        InputError: If `out` holds other files.
    """
    directory = resolve_output_path(out, directory=True)
    check_no_other_files(directory, ["digits", "run", "export"])
    train, test = write_digits(directory / "digits")

    logger.info("\n== Pretrain on the training images, without their labels")
    run = directory / "run"
    # An existing run keeps the length that it was started with.
    steps = None if duration or RunDirectory(run).read_config() else STEPS
    pretrain("simclr", train, run, steps=steps, duration=duration, set=_SETTINGS | {"runtime.report": False})
    encoder = load_image_encoder(run)
    logger.info("\n== Probe with all the training labels")
    report(run, train=train, test=test)
    logger.info("\n== Export")
    export(encoder, directory / "export")

    logger.info(f"\n== Probe with {LABELS_PER_CLASS} labels per class")
    accuracies = compare_with_few_labels(encoder, train, test)
    logger.info(f"\nOpen {run / 'report.html'} in a browser.")
    return accuracies
