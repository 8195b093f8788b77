"""The positions kernel against the reference, and as an engine calls it."""

import pytest

from cutgen.families.positions.compute import sized
from cutgen.gpu.verify import verify


@pytest.mark.parametrize("flags", ["--family positions", "--family positions --arch sm_80"])
def test_verifies(built, worker, flags):
    result = worker.call(verify, built(flags).artifact, sized(3, 128, 2000))
    assert (result.cases, result.elements > 100_000) == (7, True)


def test_a_call_from_pytorch(built, torch):
    q_offsets, lengths, table = (
        torch.tensor(own, dtype=torch.int32, device="cuda")
        for own in ([0, 2, 2, 3], [17, 5, 40], [[4, 2, 0], [1, 0, 0], [9, 8, 7]])
    )
    frequencies = torch.tensor([[1.0, 0.1], [0.5, 0.05]], device="cuda")
    kernel = built("--family positions")
    cos_sin, slots, every_row, last_rows = kernel(
        q_offsets, lengths, table, frequencies, tokens=4, page=16, long_after=32
    )
    assert (slots.tolist(), every_row.tolist(), last_rows.tolist()) == ([79, 32, 119, -1], [0, 1, 2, 3], [1, -1, 2])
    angles = torch.tensor([[15, 1.5], [16, 1.6], [19.5, 1.95], [0, 0]], device="cuda")
    torch.testing.assert_close(cos_sin, torch.cat([angles.cos(), angles.sin()], 1))


@pytest.mark.unsanitized
def test_it_has_a_baseline(built, torch):
    assert built("--family positions").profile().why_no_baseline is None
