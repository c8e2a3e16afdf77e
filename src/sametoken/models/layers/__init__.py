"""The modules that families are composed of. Each owns its weight names, forward pass, cache spec and cost."""

from .attention import Attention, CrossAttention, EncoderAttention
from .linear import Conv1d, Embedding, Linear
from .mlp import MLP
from .module import Module
from .norm import LayerNorm, Norm, RMSNorm
from .residual import Layer, ParallelLayer, PostNormLayer, PreNormLayer

__all__ = [
    "MLP",
    "Attention",
    "Conv1d",
    "CrossAttention",
    "Embedding",
    "EncoderAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "Module",
    "Norm",
    "ParallelLayer",
    "PostNormLayer",
    "PreNormLayer",
    "RMSNorm",
]
