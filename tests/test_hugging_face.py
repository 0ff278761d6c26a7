"""Hugging Face models as they are loaded, and BatchNorm on the statistics of the batch."""

import numpy as np
import torch
import transformers
from torch import nn

import convcheck
from convcheck.frontends.torch import TorchFrontend
from convcheck.plugins import LoadOptions
from support import graphs
from support.graphs import plain


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).eval()


def test_keyword_inputs_and_a_returned_cache():
    encoded = transformers.BatchEncoding(
        {"attention_mask": torch.tensor([[1, 1, 1, 0]]), "input_ids": torch.tensor([[3, 9, 27, 0]])}
    )
    report = convcheck.compare(gpt2(), encoded)
    assert report.passed, report
    assert [output.name.rpartition(".")[2] for output in report["relax"].outputs] == ["logits", "key", "value"]


def test_a_cache_among_the_example_inputs_is_fed_and_left_as_it_was():
    model, ids = gpt2(), torch.tensor([[3, 9, 27]])
    with torch.no_grad():
        name, cache = list(model(ids[:, :2]).items())[1]
        expected = model(ids).logits[:, 2:]
    source = TorchFrontend().load(model, LoadOptions(), {"input_ids": ids[:, 2:], name: cache})
    inputs = source.describe().example
    assert list(inputs) == ["input_ids", f"{name}.0.key", f"{name}.0.value"]
    np.testing.assert_allclose(plain(source.translate(inputs), inputs)["logits"], expected, atol=1e-5)
    assert cache.layers[0].keys.shape[2] == 2


def test_training_uses_the_statistics_of_the_batch(cli):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    weight, bias = (parameter.detach().numpy() for parameter in model[0].parameters())

    def by_batch(x):
        y = x @ weight.T + bias
        return (y - y.mean(0)) / np.sqrt(y.var(0) + 1e-5)

    report = convcheck.compare(model, backends="relax,torch", against=by_batch, training=True, samples=2)
    assert report.passed, report
    assert model[1].num_batches_tracked == 0 and model[1].track_running_stats
    cli("compare", graphs.saved(graphs.mlp(), "m.onnx"), "--training", "--backends", "onnx").assert_refused(
        "--training is for"
    )
