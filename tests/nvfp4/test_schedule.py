"""How the Hopper path divides a product among tiles and splits."""

import random
from importlib import import_module

import pytest
import torch


@pytest.fixture
def choice(nvfp4):
    """Otherwise only a product on Hopper imports it."""
    return import_module(f"{nvfp4.__name__}.product.hopper.choice")


def random_layers(choice, count):
    draw = random.Random(0)
    for _ in range(count):
        columns, depth = (
            draw.randrange(1, 1 << draw.randrange(7, 17)),
            16 * draw.randrange(1, 1 << draw.randrange(4, 11)),
        )
        yield choice.Layer(columns, depth, draw.random() < 0.3, draw.random() < 0.9, draw.choice([114, 132]))


def test_splits_are_never_empty_and_fit_one_wave(choice):
    draw = random.Random(1)
    for layer in random_layers(choice, 40):
        for rows in (draw.randrange(1, 1 << bits) for bits in (4, 7, 9, 11, 17)):
            chosen = choice.choose(layer, rows)
            if isinstance(chosen, choice.Tiles) and chosen.splits > 1:
                spans, tiles = -(-layer.depth // 256), -(-rows // chosen.tile.rows) * -(-layer.columns // 128)
                assert chosen.tile.columns == 128 and (chosen.splits - 1) * -(-spans // chosen.splits) < spans
                assert (tiles - chosen.whole_tiles) * chosen.splits <= layer.multiprocessors * chosen.programs


@pytest.mark.parametrize(
    ("columns", "depth", "multiprocessors"), [(21248, 320, 132), (22528, 320, 132), (18560, 384, 114), (12544, 512, 78)]
)
def test_the_only_tile_for_some_rows_is_kept(choice, columns, depth, multiprocessors):
    layer = choice.Layer(columns, depth, False, True, multiprocessors)
    chosen = [choice.choose(layer, rows) for rows in range(1, 513)]
    assert 0 < len({each[:2] for each in chosen if isinstance(each, choice.Tiles)}) <= 8


@pytest.mark.parametrize(("columns", "is_exchanged"), [(4096, True), (4088, True), (4092, False)])
def test_tma_never_stores_beyond_a_row_of_out(nvfp4, columns, is_exchanged):
    plan = import_module(f"{nvfp4.__name__}.product.hopper.plan")
    shapes = [(9000, 32), (9088, 4), (columns, 32), (4096, 4)]
    tensors = [torch.empty(shape, dtype=torch.uint8, device="meta") for shape in shapes]
    wider = torch.empty(9000, 4096, dtype=torch.bfloat16, device="meta")
    *operands, out = nvfp4._runtime.Plan().describe((*tensors, wider[:, :columns]), growing=())
    x, weights = (plan.Matrix(*pair, plan.SfLayout.layout_128x4) for pair in (operands[:2], operands[2:]))
    call = plan.Product(x, weights, nvfp4.product.results.Results(out), None)
    assert (plan._exchanged(call, nvfp4._runtime.Device("cuda", "sm_90", 132, 232448)) is not None) == is_exchanged


def test_a_layer_needs_few_binaries_and_reads_only_what_it_can(choice):
    for layer in random_layers(choice, 40):
        chosen = {choice.choose(layer, rows) for rows in range(1, 513, 7)}
        tiled = {each[:2] for each in chosen if isinstance(each, choice.Tiles)}
        assert len(tiled) <= 8
        assert not layer.must_arrange or all(is_arranged for _, is_arranged in tiled)
        assert layer.is_direct or all(isinstance(each, choice.Tiles) for each in chosen)


def test_one_more_row_does_not_cost_another_tile(choice):
    assert choice.choose(choice.Layer(13824, 5120, False, True, 132), 257).tile.rows > 256


def test_tiles_fit_shared_memory_in_a_known_order(choice):
    """PTX finds the codes and the activations by their sizes, so no other buffer may have the same."""
    for programs, tiles in enumerate((choice.TILES, choice.SHORT_TILES), 1):
        for tile in tiles:
            parts = 128 // tile.columns
            codes, x = 16 * tile.weight_stages, tile.x_stages * tile.steps * parts * tile.rows // 8
            kibibytes = codes, x, 2 * parts * tile.weight_stages, tile.staging
            assert len(set(kibibytes)) == 4 and programs * (sum(kibibytes) + 2) <= 228, tile
