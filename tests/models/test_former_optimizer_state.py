"""A rank's optimizer file from the first release, in which gpt-oss's weights were transposed."""

import torch
from ranks import on_ranks
from tiny_models import tiny

import smartmoe


def load_both_layouts(folder):
    model = smartmoe.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    saved = optimizer.state_dict()
    present = {
        key: {name: values[name].clone() for name in ("step", "exp_avg", "exp_avg_sq")}
        for key, values in saved["state"].items()
    }
    former = {key: {name: v.mT if v.ndim == 3 else v for name, v in values.items()} for key, values in present.items()}
    assert any(v.ndim == 3 and v.shape[1] == v.shape[2] for values in present.values() for v in values.values())
    for state in former, present:
        resumed = torch.optim.Adam(model.parameters())
        resumed.load_state_dict(saved | {"state": state})
        torch.testing.assert_close([resumed.state[p] for p in model.parameters()], list(present.values()))


def test_it_is_transposed_as_it_loads_even_where_a_weight_is_square(tmp_path):
    tiny("gpt_oss", hidden_size=16, intermediate_size=16).save_pretrained(tmp_path)
    on_ranks(2, load_both_layouts, tmp_path)
