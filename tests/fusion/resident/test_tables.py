"""What a resident kernel reads ahead."""

import pytest
import torch

from anynpu.fusion.emitters.cuda.resident import tables
from anynpu.fusion.emitters.cuda.resident.geometry import Geometry
from anynpu.fusion.resident import form


@pytest.mark.parametrize(("blocks", "keys"), [(5, 256), (3, 512)], ids=["one item", "several"])
def test_each_block_fetches_the_start_of_its_own_keys_in_a_large_cache(blocks, keys):
    cache = torch.empty(2, 2, 1, 20_000, 64, dtype=torch.float16, device="meta")
    of_query, of_cache, size = (256, 64, 0), cache.stride()[1:4], cache[0].nbytes
    sizes = 2, 4, 1, 1, 64, 64, 20_000
    stage = form.Attention(cache.dtype, *sizes, 1, of_query, of_cache, of_cache, of_query, splits=2)
    small = form.Place(None, 0, 1024)
    step = form.Step(0, (small, form.Place(0, 0, size), form.Place(0, size, size), small, small))
    layout = Geometry(form.Resident((stage,), ((step,),), 1024, 1, 0), blocks, 2**17)

    reads = tables.reads(layout, lambda place: place.offset)
    fetched = [[(x["address"], x["bytes"]) for x in row if x["count"]] for row in reads]
    assert not any(fetched[stage.items :])
    for rank, own in enumerate(fetched[: stage.items]):
        starts = (10_000 * (rank // 2) + key for key in range(0, keys, 128))
        rows = (cache[side, rank % 2, 0, key] for key in starts for side in (0, 1))
        assert own == [(2 * each.storage_offset(), 2**14) for each in rows]
