"""Tables as the features of a graph, for PyTorch Geometric's loaders."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from ._table import Table

__all__ = ["FeatureStore"]

Features: TypeAlias = Table | torch.Tensor


class FeatureStore(torch_geometric.data.FeatureStore):  # type: ignore[misc]
    """Features that stay on a drive. Ordinary tensors, such as labels, may stand beside them.

    A key of `features` is an attribute's name, or a node type and that name. Rows arrive on
    `device`, or without one where their indices are.

        store = nvm_gpu.pyg.FeatureStore({"x": Table.open("x.npy"), "y": labels}, device="cuda")
        loader = NodeLoader((store, graph_store), sampler, input_nodes=seeds, batch_size=1024)
    """

    def __init__(
        self,
        features: Mapping[str | tuple[Any, str], Features] | None = None,
        *,
        device: str | int | torch.device | None = None,
    ) -> None:
        super().__init__()
        self._device = None if device is None else torch.device(device)
        self._features: dict[tuple[Any, str], Features] = {}
        for key, value in (features or {}).items():
            group, name = key if isinstance(key, tuple) else (None, key)
            self.put_tensor(value, group, name, None)

    def _indices(self, index: Any, features: Features) -> torch.Tensor:
        if index is None or isinstance(index, slice):
            rows = range(len(features))[index or slice(None)]
            return rows.start + rows.step * torch.arange(len(rows), device=self._device)
        indices = torch.as_tensor(index, device=self._device)
        return indices if indices.numel() else indices.long()

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        """With an index it writes those rows, for which a table must be writable."""
        key = attr.group_name, attr.attr_name
        is_whole = attr.index is None
        if not is_whole and key not in self._features:
            indices = self._indices(attr.index, tensor).cpu()
            if not (is_whole := torch.equal(indices, torch.arange(len(tensor)))):
                raise ValueError(f"{key} has no rows yet, so its first put must give all, in order")
            # Later puts write these rows, which must not be the caller's own.
            tensor = tensor if isinstance(tensor, Table) else torch.as_tensor(tensor).clone()
        if is_whole:
            self._features[key] = tensor if isinstance(tensor, Table) else torch.as_tensor(tensor)
            return True
        features, rows = self._features[key], torch.as_tensor(tensor)
        indices = self._indices(attr.index, features)
        if isinstance(features, Table):
            features.scatter(indices.to(rows.device), rows)
        else:
            features[indices.to(features.device)] = rows.to(features.device)
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """The same as `put_tensor`. PyG's own would first remove all of the attribute's rows."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _get_tensor(self, attr: TensorAttr) -> torch.Tensor:
        features = self._features[attr.group_name, attr.attr_name]
        indices = self._indices(attr.index, features)
        if isinstance(features, Table):
            return features[indices]
        return features[indices.to(features.device)].to(indices.device)

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        return self._features.pop((attr.group_name, attr.attr_name), None) is not None

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...] | None:
        features = self._features.get((attr.group_name, attr.attr_name))
        if features is None or attr.index is None:
            return None if features is None else tuple(features.shape)
        indices = self._indices(attr.index, features)
        rows = (int(indices.sum()),) if indices.dtype == torch.bool else indices.shape
        return (*rows, *features.shape[1:])

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        """One for each attribute, with no index."""
        return [TensorAttr(group, name) for group, name in self._features]
