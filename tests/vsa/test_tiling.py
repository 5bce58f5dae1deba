"""The tiling utilities, which need no GPU."""

import itertools
import math

import pytest
import torch


def tiles_by_definition(grid, tile):
    """Each tile's raster indices."""
    tiles = {}
    for index, position in enumerate(itertools.product(*map(range, grid))):
        tiles.setdefault(tuple(p // edge for p, edge in zip(position, tile, strict=True)), []).append(index)
    return [tiles[key] for key in sorted(tiles)]


@pytest.mark.parametrize("grid", [(1, 1, 1), (4, 8, 8), (5, 7, 9), (3, 17, 2)])
@pytest.mark.parametrize("tile", [(4, 4, 4), (2, 8, 8), (4, 8, 8), (1, 4, 16)])
def test_metadata_follows_the_definition(vsa, grid, tile):
    tiles, block = tiles_by_definition(grid, tile), math.prod(tile)
    partition = list(itertools.chain(*tiles))
    num_tiles = tuple(math.ceil(extent / edge) for extent, edge in zip(grid, tile, strict=True))
    expected = {
        "tile_partition_indices": torch.tensor(partition),
        "reverse_tile_partition_indices": torch.tensor([partition.index(i) for i in range(len(partition))]),
        "variable_block_sizes": torch.tensor([len(tokens) for tokens in tiles], dtype=torch.int32),
        "non_pad_index": torch.cat([torch.arange(len(tokens)) + i * block for i, tokens in enumerate(tiles)]),
    }
    parts = [
        vsa.get_tile_partition_indices(grid, tile, "cpu"),
        vsa.get_reverse_tile_partition_indices(grid, tile, torch.device("cpu")),
        vsa.construct_variable_block_sizes(grid, num_tiles, "cpu", tile),
        vsa.get_non_pad_index(expected["variable_block_sizes"], block),
    ]

    metadata = vsa.build_vsa_metadata(grid, tile, "cpu")

    assert (metadata.pop("num_tiles"), metadata.pop("max_block_size")) == (num_tiles, block)
    torch.testing.assert_close(metadata, expected, rtol=0, atol=0)
    torch.testing.assert_close(parts, list(expected.values()), rtol=0, atol=0)


@pytest.mark.parametrize(("grid", "tiles"), [((16, 28, 52), 364), ((21, 30, 52), 624), ((21, 45, 80), 1440)])
def test_wans_grids(vsa, grid, tiles):
    sizes = vsa.build_vsa_metadata(grid, device="cpu")["variable_block_sizes"]
    assert (vsa.VSA_TILE_SIZE, len(sizes), sizes.sum()) == ((4, 4, 4), tiles, math.prod(grid))


def test_only_the_metadata_needs_a_tile_that_attention_takes(vsa):
    partition = vsa.get_tile_partition_indices((4, 4, 4), (3, 3, 3), "cpu")
    assert partition.tolist() == list(itertools.chain(*tiles_by_definition((4, 4, 4), (3, 3, 3))))
    with pytest.raises(ValueError, match="Unsupported VSA tile volume 27"):
        vsa.build_vsa_metadata((4, 4, 4), (3, 3, 3), "cpu")


def test_bare_cuda_is_the_current_gpu(vsa, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    resolved = [vsa._canonicalize_device(device) for device in ("cuda", torch.device("cuda"), "cuda:1", "cpu")]
    monkeypatch.undo()
    assert list(map(str, resolved)) == ["cuda:3", "cuda:3", "cuda:1", "cpu"]
