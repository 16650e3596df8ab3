"""Features of molecules: an encoder's, and the fingerprint baselines."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sslkit.data.graphs import ATOM_VALUES, Graphs
from sslkit.data.sampler import sample_indices
from sslkit.distributed.context import DistributedContext
from sslkit.encoders.backbone import BaseBackbone
from sslkit.encoders.joined_encoder import FINGERPRINT_WIDTH, AnyMoleculeEncoder, FixedFeatures
from sslkit.encoders.molecule_encoder import MoleculeEncoder
from sslkit.evaluation.features import Features, collect_features
from sslkit.evaluation.monitors import Monitor, Validation
from sslkit.randomness import Keys
from sslkit.training.hardware import configure_allocator

if TYPE_CHECKING:
    from sslkit.data.molecules.source import MoleculeSource

_CHUNK_SIZE = 2_500  # with fingerprints, each copy of a chunk takes 25 MB
_SUBTREE_HEIGHT = 3
_MAX_BATCH_SIZE = 256
_MAX_PAIRS_PER_BATCH = 2**18  # a transformer pads each molecule to the largest of its batch
Network = Callable[[Graphs], Tensor]


def _split_into_batches(sizes: np.ndarray) -> Iterator[slice]:
    start = 0
    while start < len(sizes):
        widest = np.maximum.accumulate(sizes[start : start + _MAX_BATCH_SIZE])
        count = max(1, int((np.arange(1, len(widest) + 1) * widest**2 <= _MAX_PAIRS_PER_BATCH).sum()))
        yield slice(start, start := start + count)


def compute_graph_features(network: Network, source: "MoleculeSource", indices: Sequence[int]) -> Generator[Features]:
    chosen = np.asarray(indices, np.int64)
    for rows in _split_into_batches(source.count_atoms()[chosen]):
        origins = np.zeros((len(chosen[rows]), 4), np.int64)
        origins[:, 0] = chosen[rows]
        with torch.no_grad():
            values = network(source.load_graphs(chosen[rows])).cpu()
        yield Features(origins, [values])


def _compute_part_features(part: MoleculeEncoder | FixedFeatures, source: "MoleculeSource", is_cached: bool) -> Tensor:
    if isinstance(part, MoleculeEncoder):
        return Features.concatenate(compute_graph_features(part, source, range(len(source)))).values[0]
    compute, argument = part.get_function()
    title = "computing descriptors" if part.descriptors else "fingerprinting"
    # A chunk's fingerprints take less time than starting workers does.
    values = source.compute_table(compute, title, argument, is_cached=is_cached, is_parallel=bool(part.descriptors))
    return torch.from_numpy(values.astype(np.float32))


def iterate_molecule_features(
    encoder: AnyMoleculeEncoder, source: "MoleculeSource", indices: Sequence[int], is_cached: bool = True
) -> Iterator[Features]:
    """In chunks. With `is_cached`, fixed features are kept on disk."""
    for start in range(0, len(indices), _CHUNK_SIZE):
        chosen = np.asarray(indices[start : start + _CHUNK_SIZE], np.int64)
        chunk = source.select_subset(chosen)
        origins = np.zeros((len(chosen), 4), np.int64)
        origins[:, 0] = chosen
        yield Features(
            origins, [torch.cat([_compute_part_features(part, chunk, is_cached) for part in encoder.parts], dim=1)]
        )


def extract_molecule_features(
    encoder: AnyMoleculeEncoder,
    source: "MoleculeSource",
    context: DistributedContext,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> Features | None:
    """Each process embeds a part, and the first gets the whole."""
    configure_allocator()
    batches = iterate_molecule_features(
        encoder.to(context.device), source, context.get_shard_range(len(source)), not reduce
    )
    return next(iter(collect_features(batches, source, context, reduce)), None)


def count_subtrees(graphs: Graphs) -> Tensor:
    """Weisfeiler-Lehman subtree features (Shervashidze et al., 2011), hashed into a fixed width."""
    atoms = dict(zip(ATOM_VALUES, graphs.atoms.long().T, strict=True))
    labels = Keys(atoms["element"] << 16 | atoms["charge"] << 8 | atoms["aromatic"]).fork("atom").values
    sources, targets = graphs.edges
    orders = graphs.bonds[:, 0].repeat(2)
    counts = torch.zeros(len(graphs) * FINGERPRINT_WIDTH)
    for _ in range(_SUBTREE_HEIGHT + 1):
        counts += (graphs.owners * FINGERPRINT_WIDTH + labels % FINGERPRINT_WIDTH).bincount(minlength=len(counts))
        neighbours = Keys(labels[sources] ^ orders).fork("neighbour").values
        labels = Keys(labels.index_add(0, targets, neighbours) % 2**32).fork("subtree").values
    return counts.view(len(graphs), -1)


def compute_baseline_features(source: "MoleculeSource", names: Collection[str]) -> dict[str, Tensor]:
    """By their `names` in a probe's `baselines`. The forest's are Morgan counts, then RDKit's descriptors."""
    features = {"morgan": _compute_part_features(FixedFeatures.create("morgan"), source, True)}
    if "weisfeiler_lehman" in names:
        batches = compute_graph_features(count_subtrees, source, range(len(source)))
        features["weisfeiler_lehman"] = Features.concatenate(batches).values[0]
    descriptors = _compute_part_features(FixedFeatures.create("rdkit-descriptors"), source, True)
    features["forest"] = torch.cat([features["morgan"], descriptors], dim=1)
    return {name: features[name] for name in names}


class MoleculeMonitor(Monitor):
    def __init__(
        self,
        backbone: BaseBackbone,
        source: "MoleculeSource",
        count: int,
        validation: Validation | None,
        context: DistributedContext,
    ) -> None:
        super().__init__(backbone, validation, context)
        self._monitored = source.select_subset(
            np.array(self._select_shard(sorted(sample_indices(len(source), count))), np.int64)
        )
        self._identities = np.zeros(len(validation.source) if validation else 0, np.int64)
        if validation:
            self._labelled: MoleculeSource = validation.source  # type: ignore[assignment]
            used = self._labelled.select_subset(np.array(validation.indices))
            self._identities[validation.indices] = used.compute_identities()

    def _run_network(self, graphs: Graphs) -> Tensor:
        return self._encode(graphs.to(self.context.device))

    def _extract_monitored_features(self) -> list[Tensor]:
        return [
            batch.values[0]
            for batch in compute_graph_features(self._run_network, self._monitored, range(len(self._monitored)))
        ]

    def _extract_validation_features(self, indices: list[int], hashed: bool) -> Generator[Features]:
        for batch in compute_graph_features(self._run_network, self._labelled, indices):
            batch.origins[:, 3] = self._identities[batch.origins[:, 0]]
            yield batch
