"""Self-supervised pretraining: from unlabelled images or molecules to a scored, portable encoder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sslkit.errors import InputError, Stopped, TrainingError

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Stopped",
    "TrainingError",
    "compare",
    "curate",
    "demo",
    "embed",
    "export",
    "finetune",
    "load_encoder",
    "pack",
    "predict",
    "pretrain",
    "preview",
    "probe",
    "report",
    "search",
    "select",
    "submit",
]

if TYPE_CHECKING:
    from sslkit.api.compare import compare
    from sslkit.api.curate import curate
    from sslkit.api.demo import demo
    from sslkit.api.embed import embed
    from sslkit.api.export import export
    from sslkit.api.finetune import finetune
    from sslkit.api.load_encoder import load_encoder
    from sslkit.api.pack import pack
    from sslkit.api.predict import predict
    from sslkit.api.pretrain import pretrain
    from sslkit.api.preview import preview
    from sslkit.api.probe import probe
    from sslkit.api.report import report
    from sslkit.api.search import search
    from sslkit.api.select import select
    from sslkit.api.submit import submit
else:
    # Importing a subpackage binds its name here and would shadow the function of that name, so unbind both now.
    import_module("sslkit.export")
    import_module("sslkit.report")
    del export, report

    def __getattr__(name: str) -> Any:
        """Import a public function on first use, so that `sslkit --help` does not wait for torch."""
        if name not in __all__:
            raise AttributeError(f"module 'sslkit' has no attribute {name!r}")
        return getattr(import_module(f"sslkit.api.{name}"), name)
