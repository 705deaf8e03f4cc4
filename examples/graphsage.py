"""Trains GraphSAGE with PyG's loader, on a graph whose features and edges stay in files."""

import tempfile
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput

import nvm_gpu
from nvm_gpu import Table

NODES, DEGREE, CLASSES, FAN_OUT = 20_000, 20, 4, 10
device = "cuda" if torch.cuda.is_available() else "cpu"


class Sampler(BaseSampler):  # type: ignore[misc]
    """Two hops of random neighbours, from a table that has a row of them for each node."""

    def __init__(self, neighbours: Table) -> None:
        self.neighbours = neighbours

    def sample_from_nodes(self, index: NodeSamplerInput, **options: Any) -> SamplerOutput:
        hops = [index.node.to(device)]
        for _ in range(2):
            choices = torch.randint(DEGREE, (len(hops[-1]), FAN_OUT), device=device)
            hops.append(self.neighbours[hops[-1]].gather(1, choices).flatten())
        nodes = torch.cat(hops)
        sources = torch.arange(len(hops[0]), len(nodes), device=device)
        targets = (sources - len(hops[0])) // FAN_OUT
        return SamplerOutput(nodes, sources, targets, None, metadata=(index.input_id, None))

    def sample_from_edges(self, *arguments: Any, **options: Any) -> SamplerOutput:
        raise TypeError("this sampler starts from nodes")


with tempfile.TemporaryDirectory() as folder:
    # A node's own features say little of its class, and its neighbours' together say much.
    random, labels = np.random.default_rng(0), np.arange(NODES) % CLASSES
    features = random.standard_normal((NODES, 32), np.float32) + np.eye(32, dtype="f4")[labels]
    edges = random.integers(NODES // CLASSES, size=(NODES, DEGREE)) * CLASSES + labels[:, None]
    np.save(f"{folder}/edges.npy", edges)
    shards = [f"{folder}/features-{number}.npy" for number in range(4)]
    for path, part in zip(shards, np.split(features, 4), strict=True):
        np.save(path, part)

    store = nvm_gpu.pyg.FeatureStore(
        {"x": Table.concat(shards), "y": torch.tensor(labels)}, device=device
    )
    sampler = Sampler(Table.open(f"{folder}/edges.npy"))
    loader = NodeLoader((store, Data()), sampler, torch.arange(NODES), batch_size=250, shuffle=True)
    model = GraphSAGE(32, 64, num_layers=2, out_channels=CLASSES).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in loader:
        scores, wanted = (
            model(batch.x, batch.edge_index)[: batch.batch_size],
            batch.y[: batch.batch_size],
        )
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, wanted).backward()
        optimizer.step()
    # The last batch was new to the model when it was scored.
    print(f"accuracy: {(scores.argmax(1) == wanted).float().mean():.2f}")
