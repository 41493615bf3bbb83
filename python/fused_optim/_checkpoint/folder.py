"""Reading single items from a torch.distributed.checkpoint folder, on one rank alone."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata


class Folder:
    """An item's name is the path to it in the saved dict, joined by dots."""

    def __init__(self, checkpoint_id: str | os.PathLike[str]) -> None:
        self.path = Path(checkpoint_id)
        if not (self.path / ".metadata").is_file():
            raise FileNotFoundError(
                f"{self.path} is not a finished torch.distributed.checkpoint folder: it has no "
                ".metadata"
            )
        self._reader = FileSystemReader(self.path)
        self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, True)

    def names(self) -> list[str]:
        return list(self._metadata.state_dict_metadata)

    def describe(self, name: str) -> tuple[torch.Size, torch.dtype] | None:
        """The shape and dtype of a tensor, and None for any other item."""
        item = self._metadata.state_dict_metadata[name]
        if not isinstance(item, TensorStorageMetadata):
            return None
        return item.size, item.properties.dtype

    def check_files(self, names: set[str]) -> None:
        """Raises unless the files that hold those items are there, and long enough."""
        ends: dict[str, int] = {}
        for index, place in self._metadata.storage_data.items():
            if index.fqn in names:
                end = place.offset + place.length
                ends[place.relative_path] = max(ends.get(place.relative_path, 0), end)
        for file, end in ends.items():
            if (size := (self.path / file).stat().st_size) < end:
                raise ValueError(f"{self.path / file} is cut short: it has {size} of {end} bytes")

    def read_whole(self, names: list[str]) -> dict[str, Any]:
        """Tensors come to the CPU."""
        return self._read({name: self._empty(name) for name in names})

    def read_into(self, name: str, target: Tensor) -> Tensor:
        """Of a DTensor, this reads the rank's own part."""
        self._read({name: target})
        return target

    def _empty(self, name: str) -> Tensor | None:
        found = self.describe(name)
        return torch.empty(found[0], dtype=found[1], device="cpu") if found else None

    def _read(self, items: dict[str, Any]) -> dict[str, Any]:
        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(items, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return items
