import numpy as np
import pytest
import torch
from rdkit import Chem
from rdkit.Chem import rdFingerprintGenerator
from torch.utils._python_dispatch import TorchDispatchMode

from sslkit.data.molecules.source import build_graphs
from sslkit.encoders.graph_networks.directed import DirectedLayer
from sslkit.methods import Progress
from support import (
    GRAPH_BACKBONES,
    GRAPH_METHODS,
    assemble_training,
    build_molecule_rows,
    build_tiny_graph_settings,
    load_first_samples,
)

aten = torch.ops.aten
# On a GPU, these wait for the device: they return a value, or a shape that depends on values.
SYNCHRONISING = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
    aten.linalg_matrix_exp,
)


class RefuseSynchronisation(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket not in SYNCHRONISING, operation
        if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            assert not any(index is not None and index.dtype == torch.bool for index in arguments[1]), "a boolean index"
        return operation(*arguments, **options or {})


@pytest.mark.parametrize(
    ("method", "backbone"),
    [(method, "gin") for method in GRAPH_METHODS] + [("graph-context", backbone) for backbone in GRAPH_BACKBONES],
)
def test_a_step_on_graphs_does_not_wait_for_the_device(method, backbone, molecules):
    trainer, loader = assemble_training(method, molecules, build_tiny_graph_settings(method, backbone))
    samples = load_first_samples(trainer, loader)
    views = samples.build_views(slice(None))
    batch = trainer.gradients.build_batch(samples, Progress(0, 4, 0.5))
    with RefuseSynchronisation():
        trainer.gradients.compute(lambda rows: views, batch)
    assert trainer.method.backbone.model.embedding.weight.grad.any()


def test_a_directed_message_leaves_out_the_reverse_bond():
    graphs = build_graphs(["CC(O)C1CC1", "C", "CN"])
    edges = graphs.edges.T.tolist()
    layer = DirectedLayer(4).double()
    states = torch.randn(len(edges), 4, dtype=torch.float64)
    messages = layer.norm(states).relu()
    expected = [
        state
        + layer.linear(
            sum(
                (
                    message
                    for (first, second), message in zip(edges, messages, strict=True)
                    if second == source and first != target
                ),
                0 * state,
            )
        )
        for state, (source, target) in zip(states, edges, strict=True)
    ]
    torch.testing.assert_close(layer(states, graphs.edges, len(graphs.owners)), torch.stack(expected))


def test_the_descriptor_loss_follows_its_formula(molecules):
    trainer, loader = assemble_training(
        "descriptors", molecules, build_tiny_graph_settings("descriptors", precision="fp64")
    )
    samples = load_first_samples(trainer, loader)
    method = trainer.method
    batch = trainer.gradients.build_batch(samples, Progress(0, 4, 0.5))
    features = method.encode(samples.build_views(slice(None)))["features"]
    generator = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=1024)
    smiles = [build_molecule_rows()[index][0] for index in samples.indices]
    bits = torch.from_numpy(
        np.array([generator.GetFingerprintAsNumPy(Chem.MolFromSmiles(text)) for text in smiles], bool)
    )
    probabilities = method.bit_head(features).sigmoid()
    entropy = -torch.where(bits, probabilities, 1 - probabilities).log().mean()
    expected = (
        method.head(features) - batch.targets["descriptors"]
    ).square().mean() + method.settings.bit_weight * entropy
    torch.testing.assert_close(method.loss({"features": features}, batch), expected)
