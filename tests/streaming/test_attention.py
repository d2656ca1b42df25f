import pytest
import torch

import quintain as qt
from quintain.training.gpt.model import GPT, Architecture
from tests.streaming.tables import EOS, documents_of, steps_of, token_table


@pytest.fixture(params=["concat", "best_fit"])
def packed(request, tmp_path):
    """A batch with padding and an empty row, and its documents one by one."""
    table = token_table(tmp_path / "t", [5, 0, 9, 2, 20, 3, 1, 6])
    (batch,) = qt.Stream(table, seq_len=16, batch_size=5, eos_id=EOS, packing=request.param, isolate_documents=True)
    torch.manual_seed(0)
    return batch, [torch.tensor([ids]) for ids in documents_of(steps_of([batch])) if len(ids) > 1]


def sharpened(model):
    """New weights are so small that attention hardly matters."""
    for each in model.parameters():
        torch.nn.init.normal_(each, std=0.5)
    return model.eval().requires_grad_(False)


def test_our_model_gives_a_packed_batch_the_loss_of_its_samples(packed):
    (batch, samples), model = packed, sharpened(GPT(Architecture(2, 2, 16, context=16, vocab_size=50)))
    expected = pytest.approx(sum(model(ids, ids).item() for ids in samples), rel=1e-5)
    assert model(batch["input_ids"], batch["labels"], batch["position_ids"]).item() == expected
    assert model(batch["input_ids"], batch["labels"]).item() != expected


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_hugging_faces_gpt2_does_too(packed, attention):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, attn_implementation=attention)
    (batch, samples), model = packed, sharpened(GPT2LMHeadModel(config))
    total = sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in samples)
    expected = pytest.approx(total / sum(ids.shape[1] - 1 for ids in samples), rel=1e-5)
    arguments = {key: batch[key] for key in ("input_ids", "labels", "position_ids")}
    assert model(**arguments, attention_mask=qt.document_mask(batch["doc_ids"])).loss.item() == expected
    assert model(**arguments, attention_mask=torch.ones_like(batch["doc_ids"])).loss.item() != expected


def test_cumulative_lengths_break_at_documents_padding_and_rows():
    found = qt.cu_seqlens(torch.tensor([[0, 0, 1, -1], [0, 0, 0, 0], [0, 0, 0, 1], [-1, -1, -1, -1]]))
    assert (found.tolist(), found.dtype) == ([0, 2, 3, 4, 8, 11, 12, 16], torch.int32)
