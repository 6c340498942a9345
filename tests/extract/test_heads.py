"""The lens and head drift, from stores alone, against the models' own heads."""

import numpy as np
import planted
import pytest
import tiny
import torch

import cogex
from cogex.analyze.compare import compare
from cogex.analyze.lens import lens
from cogex.analyze.redundancy import redundancy
from cogex.report.depth_figures import plot_redundancy
from cogex.report.depth_tables import redundancy_tables

DATA = planted.questions(train=2, test=3, counts=(4, 2, 3))
TOK = tiny.tokenizer()
#: A plain head, a capped one, two that scale, and one with a bias after a LayerNorm.
HEADS = ["Llama", "Gemma 2", "Cohere", "Granite", "Phi"]


def logits_from(net, module, states):
    """The model's own logits when `states` are the input of one of its last modules."""
    with torch.no_grad(), module.register_forward_pre_hook(lambda *_: (states[None],)):
        return net(torch.zeros(1, len(states), dtype=torch.long)).logits[0]


@pytest.mark.parametrize("family", HEADS)
def test_the_lens_equals_the_models_own_head_at_every_layer(family, tmp_path):
    net = tiny.model(family)
    tree = cogex.answer(net, tmp_path, tokenizer=TOK, data=DATA, max_new_tokens=1, name="run")
    found = lens(tree)["toy"]
    norm = getattr(net.model, "norm", None) or net.model.final_layernorm
    labels = TOK.convert_tokens_to_ids(list("1234"))
    for i, prompt in enumerate(tree["toy/answers/run"]["prompt"].values[:, 0]):
        states, logits = tiny.plain_pass(net, tiny.encode(TOK, prompt))
        by_layer = found["label_logit"][:, i, :, 0]
        np.testing.assert_allclose(by_layer[-1], logits[-1, labels], atol=2e-4)
        expected = logits_from(net, norm, torch.tensor(states[:, -1]))[:, labels]
        np.testing.assert_allclose(by_layer, expected, atol=2e-4)


@pytest.mark.parametrize("family", HEADS)
def test_head_drift_equals_that_of_the_models_own_heads(family, tmp_path):
    nets = [tiny.model(family, seed) for seed in range(2)]
    trees = [
        cogex.extract_states(net, DATA, tmp_path / str(i), tokenizer=TOK)
        for i, net in enumerate(nets)
    ]
    prompts = [tiny.encode(TOK, tiny.prompt_a(q, c)) for q in DATA.questions for c in q.choices]
    with torch.no_grad():
        normed = [
            torch.stack([net.model(torch.tensor([p])).last_hidden_state[0, -1] for p in prompts])
            for net in nets
        ]
    before, after = (
        torch.distributions.Categorical(logits=logits_from(net, net.lm_head, sum(normed) / 2))
        for net in nets
    )
    expected = float(torch.distributions.kl_divergence(before, after).mean())
    assert compare(trees, method=())["toy"]["head_kl"][1].item() == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("layers", [[0, 2, 3], [2]])
def test_redundancy_of_a_store_with_some_layers(layers, tmp_path):
    tree = cogex.extract_states(tiny.model(), DATA, tmp_path, tokenizer=TOK, layers=layers)
    results = redundancy(tree)
    assert results["toy"]["influence"].notnull().values.tolist() == [False, False, 3 in layers]
    assert results["toy"]["drop"].values.tolist() == (["3", "1-2"] if 3 in layers else [])
    assert list(redundancy_tables([results], ["some"]))
    plot_redundancy(results, tmp_path / "figure.png")
