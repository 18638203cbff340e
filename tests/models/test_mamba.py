import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

from boresight.models.hybrid.networks import Attention
from boresight.models.layers.mamba import (
    Mamba2,
    build_fused_mixer,
    replace_mixers,
    select_fastest_mixers,
)


@pytest.mark.parametrize("steps", [1, 10, 37])
def test_outputs_and_gradients_match_transformers(steps):
    torch.manual_seed(0)
    config = Mamba2Config(
        hidden_size=32, num_heads=4, head_dim=16, state_size=16, n_groups=1, chunk_size=8
    )
    module, reference = Mamba2(32), Mamba2Mixer(config, layer_idx=0)
    for value in module.parameters():
        value.data += 0.2 * torch.randn_like(value)
    reference.load_state_dict(module.state_dict())  # strict, so the parameter names agree
    hidden, weights = torch.randn(3, steps, 32, requires_grad=True), torch.randn(3, steps, 32)

    results = []
    for mixer in (module, reference):
        output = mixer(hidden)
        named = dict(mixer.named_parameters(), hidden=hidden)
        gradients = torch.autograd.grad((output * weights).sum(), list(named.values()))
        results.append({"output": output, **dict(zip(named, gradients, strict=True))})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(results[0]["output"], results[1]["output"], rtol=1e-4, atol=1e-5)


def test_attention_matches_pytorch():
    torch.manual_seed(0)
    module, reference = Attention(32, 4), nn.MultiheadAttention(32, 4, batch_first=True)
    reference.in_proj_weight.data = torch.cat([module.query.weight, module.key_value.weight])
    reference.in_proj_bias.data = torch.cat([module.query.bias, module.key_value.bias])
    reference.out_proj.load_state_dict(module.output.state_dict())
    query, context = torch.randn(2, 5, 32), torch.randn(2, 10, 32)
    torch.testing.assert_close(
        module(query, context), module.norm(query + reference(query, context, context)[0])
    )


def test_fused_mixer_uses_memory_efficient_path_for_unaligned_stride(monkeypatch):
    mock_module = SimpleNamespace(Mamba2=lambda width, **options: options)
    monkeypatch.setitem(sys.modules, "mamba_ssm", mock_module)
    mixer = Mamba2(32)
    assert mixer.in_proj.out_features % 8
    assert build_fused_mixer(mixer)["use_mem_eff_path"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="mamba-ssm's kernels need CUDA")
@pytest.mark.parametrize("width", [32, 64])  # projection row strides of 164 and 296
def test_outputs_match_mamba_ssm(width):
    pytest.importorskip("mamba_ssm", reason='it comes with pip install ".[mamba]"')
    torch.manual_seed(0)
    module, hidden = nn.Sequential(Mamba2(width)).cuda(), torch.randn(8, 10, width).cuda()
    for value in module.parameters():
        value.data += 0.1 * torch.randn_like(value)
    # Its matrix products are in TensorFloat-32.
    torch.testing.assert_close(
        replace_mixers(module, build_fused_mixer)(hidden), module(hidden), rtol=0, atol=2e-2
    )
    fastest = select_fastest_mixers(module, lambda candidate: candidate(hidden))
    torch.testing.assert_close(fastest(hidden), module(hidden), rtol=0, atol=2e-2)
