"""Mamba-2 (Dao and Gu, 2024) in plain PyTorch, with the parameter names of mamba-ssm.

The weights also load into mamba-ssm's fused Mamba2, which needs CUDA and the extra `mamba`.
"""

import copy
import math
import time
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional


class Mamba2(nn.Module):
    """The mixer in its masked-matrix form, which at a few dozen steps needs no scan."""

    def __init__(self, width: int, state: int = 16, head_width: int = 16, taps: int = 4) -> None:
        super().__init__()
        self.inner_width, self.state_size, self.head_width = 2 * width, state, head_width
        head_count = self.inner_width // head_width
        conv_width = self.inner_width + 2 * state
        self.in_proj = nn.Linear(width, self.inner_width + conv_width + head_count, bias=False)
        self.conv1d = nn.Conv1d(conv_width, conv_width, taps, groups=conv_width)
        step = torch.empty(head_count).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_bias = nn.Parameter(step.expm1().log())  # the inverse of softplus
        self.A_log = nn.Parameter(torch.empty(head_count).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(head_count))
        self.norm = nn.RMSNorm(self.inner_width, eps=1e-5)
        self.out_proj = nn.Linear(self.inner_width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        """Mix `hidden`, (batch, steps, width), causally along the steps; the shape is kept."""
        batch, step_count, _ = hidden.shape
        sizes = [self.inner_width, self.inner_width + 2 * self.state_size, len(self.D)]
        gate, mixed, step = self.in_proj(hidden).split(sizes, dim=-1)
        mixed = functional.silu(self._apply_causal_conv(mixed))
        values, write, read = mixed.split(
            [self.inner_width, self.state_size, self.state_size], dim=-1
        )

        step = functional.softplus(step + self.dt_bias).transpose(1, 2)  # (batch, heads, steps)
        elapsed = (step * self.A_log.exp()[:, None]).cumsum(dim=-1)
        # Clamping keeps the future's positive exponents from overflowing before they are masked.
        decay = (elapsed[:, :, None, :] - elapsed[..., None]).clamp(max=0).exp()
        overlap = (read @ write.transpose(1, 2)).tril()  # (batch, steps, steps)
        mixing = overlap[:, None] * decay * step[:, :, None, :]
        mixing = mixing + torch.diag_embed(self.D[:, None].expand(-1, step_count))
        output = mixing @ values.reshape(batch, step_count, -1, self.head_width).transpose(1, 2)

        output = output.transpose(1, 2).reshape(batch, step_count, self.inner_width)
        projected: Tensor = self.out_proj(self.norm(output * functional.silu(gate)))
        return projected

    def _apply_causal_conv(self, mixed: Tensor) -> Tensor:
        """Apply the depthwise convolution as one banded matrix per channel; it trains faster."""
        steps, taps = mixed.shape[1], self.conv1d.kernel_size[0]
        index = torch.arange(max(steps, taps), device=mixed.device)
        tap = index[:steps] - index[:steps, None] + taps - 1  # for each output and input step
        bands = (tap.flatten() == index[:taps, None]).to(mixed.dtype)
        matrices = (self.conv1d.weight[:, 0] @ bands).view(-1, steps, steps)
        assert self.conv1d.bias is not None
        channels_first = mixed.permute(2, 1, 0).contiguous()
        convolved = torch.baddbmm(self.conv1d.bias[:, None, None], matrices, channels_first)
        return convolved.permute(2, 1, 0).contiguous()


_TIMED_RUN_COUNT = 5


def replace_mixers[Network: nn.Module](
    network: Network, convert: Callable[[Mamba2], nn.Module]
) -> Network:
    """Return a copy of `network` with each Mamba2 replaced by `convert`, with equal weights."""
    network = copy.deepcopy(network)
    for name, module in list(network.named_modules()):
        if isinstance(module, Mamba2):
            mixer = convert(module).to(module.D.device)
            mixer.load_state_dict(module.state_dict())
            network.set_submodule(name, mixer)
    return network.eval()


def select_fastest_mixers[Network: nn.Module](
    network: Network, run: Callable[[Network], object]
) -> Network:
    """Return `network`, or its copy on mamba-ssm's kernels if `run` is faster with those."""
    mixers = [module for module in network.modules() if isinstance(module, Mamba2)]
    if not (mixers and mixers[0].D.is_cuda and find_spec("mamba_ssm")):
        return network

    def measure_time_s(candidate: Network) -> float:
        run(candidate)  # warm-up: compiles and tunes the kernels
        torch.cuda.synchronize()
        started_s = time.perf_counter()
        for _ in range(_TIMED_RUN_COUNT):
            run(candidate)
        torch.cuda.synchronize()
        return time.perf_counter() - started_s

    return min((network, replace_mixers(network, build_fused_mixer)), key=measure_time_s)


def build_fused_mixer(source: Mamba2) -> nn.Module:
    from mamba_ssm import Mamba2 as Fused

    # causal-conv1d needs a row stride that is a multiple of 8; at width 32 it is 164. Only the
    # memory-efficient path copies the rows to such a stride (mamba-ssm 2.3 or later).
    mixer: nn.Module = Fused(
        source.in_proj.in_features,
        d_state=source.state_size,
        headdim=source.head_width,
        chunk_size=32,
        use_mem_eff_path=True,
    )
    return mixer
