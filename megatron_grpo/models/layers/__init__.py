"""The kinds of layers. Each is written once: its sizes, its table of weights, its costs, and what it computes."""

from megatron_grpo.models.layers.attention import Attention
from megatron_grpo.models.layers.delta_net import DeltaNet
from megatron_grpo.models.layers.experts import Experts, StackedExperts
from megatron_grpo.models.layers.experts_beside_mlp import ExpertsBesideMlp
from megatron_grpo.models.layers.latent_attention import LatentAttention
from megatron_grpo.models.layers.layer import Layer
from megatron_grpo.models.layers.mlp import Mlp
from megatron_grpo.models.layers.per_layer import PerLayerEmbedding, PerLayerMlp
from megatron_grpo.models.layers.router import Router
from megatron_grpo.models.layers.site import Norm

__all__ = [
    "Attention",
    "DeltaNet",
    "Experts",
    "ExpertsBesideMlp",
    "LatentAttention",
    "Layer",
    "Mlp",
    "Norm",
    "PerLayerEmbedding",
    "PerLayerMlp",
    "Router",
    "StackedExperts",
]
