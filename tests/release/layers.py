"""The classes of the stored models. Pickles name them, so they never move or change what they compute."""

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.Module):
    """Its weight is stored less one, as Gemma's is."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(width)), 1e-2

    def forward(self, x):
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return (normed * (1 + self.weight.float())).to(x.dtype)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Gated(nn.Module):
    def __init__(self, gate, up, down):
        super().__init__()
        self.gate, self.up, self.down, self.act = gate, up, down, nn.SiLU()

    def forward(self, x):
        return x + self.down(self.act(self.gate(x)) * self.up(x))


def _turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Attention(nn.Module):
    """q is rotated as it leaves its layer, and k after a norm and with a cast."""

    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = [nn.Linear(width, width) for _ in range(4)]
        self.k_norm, self.is_causal = nn.RMSNorm(8), True

    def forward(self, x):
        heads = (*x.shape[:2], -1, 8)
        angles = torch.arange(x.shape[1])[:, None] * 0.5 ** (torch.arange(8) % 4)
        cos, sin = angles.cos(), angles.sin()
        q = _turned(self.q(x).view(heads).transpose(1, 2), cos, sin)
        k = _turned(self.k_norm(self.k(x).view(heads)).transpose(1, 2), cos, sin).to(x.dtype)
        v = self.v(x).view(heads).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Decoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.attention = RMSNorm(width), Attention(width)
        self.mlp = Gated(*[nn.Linear(width, width) for _ in range(3)])

    def forward(self, x):
        return self.mlp(x + self.attention(self.norm(x)))


class Patches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.projection = ChannelNorm(3), nn.Conv2d(3, width, 4, stride=4)

    def forward(self, image):
        return self.projection(self.norm(image)).flatten(2).transpose(1, 2)


class Routed(nn.Module):
    """Sends each row to two of the three experts in one of transformers' layers."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x):
        rows = x.flatten(0, -2)
        weights, ids = rows[:, :3].softmax(-1).topk(2)
        return self.experts(rows, ids, weights).view(x.shape)
