"""Put images' features into the residual stream, in the trainer and in the embedded engine."""

from typing import NamedTuple

from megatron_grpo.models.layers.site import ResidualStream, Tensor


class PlacedFeatures(NamedTuple):
    rows: Tensor  # those of a forward pass that are an image's
    features: Tensor  # [rows, depth, hidden]

    def embed(self, embeddings: Tensor) -> Tensor:
        return embeddings.index_copy(0, self.rows, self.features[:, 0])

    def after_layer(self, index: int, stream: ResidualStream) -> ResidualStream:
        if index + 1 >= self.features.shape[1]:
            return stream
        total = stream.total()
        return ResidualStream(total.index_copy(0, self.rows, total[self.rows] + self.features[:, index + 1]))
