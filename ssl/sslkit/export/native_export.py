"""An encoder of any architecture, in the files that `sslkit.load_encoder` opens."""

import json

from safetensors.torch import save

from sslkit.encoders.encoder import Encoder
from sslkit.encoders.joined_encoder import AnyMoleculeEncoder, JoinedEncoder
from sslkit.export.contents import CONFIG, FORMAT_VERSION, WEIGHTS, Export, build_export_metadata


def serialise_encoder(encoder: Encoder | AnyMoleculeEncoder) -> dict[str, bytes]:
    if isinstance(encoder, Encoder):
        record = build_export_metadata(encoder.spec)
    else:
        record = {
            "format_version": FORMAT_VERSION,
            "samples": "molecules",
            "data": {"standardise": encoder.standardisation},
        }
        record |= (
            {"parts": encoder.describe_parts()}
            if isinstance(encoder, JoinedEncoder)
            else {"backbone": encoder.architecture.model_dump()}
        )
    # Copies, because safetensors refuses tied weights.
    weights = {name: value.cpu().contiguous().clone() for name, value in encoder.model.state_dict().items()}
    files = {WEIGHTS: save(weights), CONFIG: json.dumps({"sslkit": record}, indent=2).encode()}
    return Export("sslkit", files, "").with_selection(encoder.selected_on).files
