import torch

from sslkit.methods import ViewBatch
from sslkit.randomness import Keys
from sslkit.views.tiles import drop_colour, extract_tiles


def test_each_tile_is_a_jittered_square_inside_its_own_cell():
    coordinates = torch.stack(torch.meshgrid(torch.arange(30), torch.arange(30), indexing="ij")).float()
    tiles = extract_tiles(ViewBatch(coordinates.expand(50, -1, -1, -1), 1, Keys.at(0, 0, range(50))), grid=3, size=6)
    corners = tiles.inputs[:, :, :1, :1]
    assert torch.equal(tiles.inputs - corners, coordinates[:, :6, :6].expand(450, -1, -1, -1))
    cells = 10 * torch.tensor([divmod(index, 3) for index in range(9)])
    assert (corners.view(50, 9, 2) - cells).unique().tolist() == [0, 1, 2, 3, 4]


def test_colour_dropping_keeps_one_channel():
    channels = torch.arange(3.0).view(1, 3, 1, 1).expand(4000, 3, 2, 2)
    dropped = drop_colour(ViewBatch(channels, 1, Keys.at(0, 0, range(4000))), 0.75).inputs[:, :, 0, 0]
    kinds, counts = dropped.unique(dim=0, return_counts=True)
    assert kinds.tolist() == [[0, 0, 0], [0, 1, 2], [1, 1, 1], [2, 2, 2]]
    assert (counts - 1000).abs().max() < 100
