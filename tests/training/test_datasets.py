import threading

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import streamflow as sf


class Records(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"image": torch.full((2, 3), float(index)), "target": (index, f"name {index}")}


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(7))


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_map_style_dataset_gives_the_batches_of_a_dataloader(executor):
    dataset = Subset(TensorDataset(torch.rand(12, 3), torch.arange(12)), range(1, 11))
    with sf.source(dataset, workers=2, executor=executor) | sf.batch(4) | sf.to_device("cpu") as loader:
        assert len(loader) == 3
        torch.testing.assert_close(list(loader), list(DataLoader(dataset, 4)))


def test_dicts_and_tuples_are_collated_as_a_dataloader_does():
    loader = sf.source(Records()) | sf.batch(4) | sf.to_device("cpu")
    for batch, expected in zip(loader, DataLoader(Records(), 4), strict=True):
        assert torch.equal(batch["image"], expected["image"]) and torch.equal(batch["target"][0], expected["target"][0])
        assert batch["target"][1] == list(expected["target"][1])


def test_a_map_style_dataset_is_read_by_several_workers_at_once():
    meeting = threading.Barrier(5, timeout=30)

    class Meeting(Records):
        def __getitem__(self, index):
            meeting.wait()
            return index

    assert list(sf.source(Meeting(), workers=5)) == list(range(10))


def test_getitems_is_asked_for_whole_batches():
    asked = []

    class Together(Records):
        def __getitems__(self, indices):
            asked.append(indices)
            return indices

    batches = [batch.tolist() for batch in sf.source(Together(), shuffle=True) | sf.batch(4)]
    assert sorted(asked) == sorted(batches) and [len(batch) for batch in batches] == [4, 4, 2]
    assert sorted(number for batch in batches for number in batch) == list(range(10))


def test_an_iterable_dataset_is_read_once_an_epoch_and_shared_out_among_ranks():
    loader = sf.source(Counting(), workers=3)
    assert list(loader) == list(loader) == list(range(7))
    assert [list(sf.source(Counting(), shard=(rank, 2))) for rank in range(2)] == [[0, 2, 4, 6], [1, 3, 5, 1]]
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_a_short_shard_has_a_shorter_last_batch_and_no_made_up_sample():
    dataset = TensorDataset(torch.ones(3, 2), torch.arange(3))
    ((samples, labels),) = sf.source(dataset, shard=(1, 2)) | sf.batch(2)
    assert samples.tolist() == [[1, 1]] and labels.tolist() == [2]
