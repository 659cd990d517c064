import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing import spawn

from mart.distributed import gather_states
from mart.metrics import MeanAveragePrecision, TorchmetricsMAP


def states_of(rank):
    return {
        f"only on {rank}": rank / 2,
        "uneven": [torch.full((rank, 2), rank, dtype=torch.bfloat16) for _ in range(rank)],
        "nested": {"count": rank, "flags": torch.ones(rank + 1, dtype=torch.bool), "none": []},
    }


def collectives(states):
    group = dist.group.WORLD
    before = group._get_sequence_number_for_group()
    gather_states(states, rank=0)
    return group._get_sequence_number_for_group() - before


def check_on_rank(rank, meeting_point):
    dist.init_process_group("gloo", init_method=meeting_point, rank=rank, world_size=3)
    expected = [states_of(each) for each in range(3)]
    torch.testing.assert_close(gather_states(states_of(rank)), expected)
    torch.testing.assert_close(
        gather_states(states_of(rank), rank=1), expected if rank == 1 else None
    )

    pair = dist.new_group([1, 2])
    torch.testing.assert_close(
        gather_states(states_of(rank), group=pair), expected[1:] if rank else None
    )
    in_pair = gather_states(states_of(rank), rank=2, group=pair)
    torch.testing.assert_close(in_pair, expected[1:] if rank == 2 else None)

    for receiver in (None, 0):
        with pytest.raises(TypeError, match=r"rank 2.*set"):
            gather_states({"bad": {1} if rank == 2 else 1}, rank=receiver)
    assert collectives([torch.ones(3)] * 500) == collectives([]) == 2

    # Rank 0 finds its object, rank 1 has no detection, and rank 2 no image.
    for kind in (MeanAveragePrecision, TorchmetricsMAP):
        box, label, metric = torch.tensor([[10.0, 10, 50, 50]]), torch.tensor([1]), kind()
        if rank < 2:
            pred = {"boxes": box[rank:], "scores": torch.ones(1)[rank:], "labels": label[rank:]}
            metric.update([pred], [{"boxes": box, "labels": label, "image_id": rank}])
        assert metric.compute()["map"].item() == pytest.approx(0.50495, abs=1e-5)
    dist.destroy_process_group()


@pytest.mark.slow
def test_on_three_ranks(tmp_path):
    spawn(check_on_rank, args=((tmp_path / "store").as_uri(),), nprocs=3)


def test_without_a_process_group():
    torch.testing.assert_close(gather_states(states_of(2), rank=0), [states_of(2)])
    with pytest.raises(TypeError, match="object"):
        gather_states([object()])
    with pytest.raises(ValueError, match="rank=1"):
        gather_states([], rank=1)
