import pytest
import torch
from torch.nn import functional as F

from quintain.training.model import GPT, Architecture
from quintain.training.settings import PRESETS
from quintain.training.step import learning_rate, make_optimizer, train_step

SHAPE = Architecture(layers=2, heads=2, width=16, context=8, vocab_size=11)


def test_gpt2_has_the_published_number_of_parameters():
    preset = PRESETS["gpt2"]
    with torch.device("meta"):
        model = GPT(Architecture(preset.layers, preset.heads, preset.width, preset.seq_len, 50257))
    assert sum(each.numel() for each in model.parameters()) == 124_439_808
    assert preset.seq_len * preset.batch_size == 524_288


def test_a_position_sees_only_those_before_it():
    model, ids = GPT(SHAPE), torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]])
    first, second = model.hidden(ids)
    assert torch.allclose(first[:2], second[:2])
    assert not torch.allclose(first[3], second[3])


def test_a_step_averages_over_real_targets_however_it_is_split():
    ids = torch.arange(32).reshape(4, 8) * 7 % 11
    labels = ids.clone()
    labels[2, 3:] = labels[3] = -100
    models = []
    for micro_batch in (1, 4):
        torch.manual_seed(0)
        models.append(model := GPT(SHAPE))
        expected = F.cross_entropy(model.logits(model.hidden(ids))[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        batch = {"input_ids": ids, "labels": labels}
        assert train_step(model, make_optimizer(model), batch, 1e-3, micro_batch) == pytest.approx(expected.item())
    assert torch.allclose(models[0].tokens.weight, models[1].tokens.weight, atol=1e-5)


def test_the_rate_warms_up_and_then_falls():
    assert [learning_rate(step, 6, 1.0, 2) for step in (0, 1, 2, 4)] == pytest.approx([0.5, 1, 1, 0.5])
