"""The part of a trainer's site through which tokens learn of earlier ones: in prefix trees, and across CP ranks."""

import torch
from megatron.core import parallel_state, tensor_parallel

from megatron_grpo.backend.forest import Forest
from megatron_grpo.kernels.delta.net import DeltaInputs, DeltaState, forest_delta_net
from megatron_grpo.models.layers.site import AttentionSpec, Site, Tensor


class MixingSite(Site):
    _forest: Forest

    def attend(self, attention: AttentionSpec, query: Tensor, entries: Tensor, sinks: Tensor | None) -> Tensor:
        forest, group = self._forest, parallel_state.get_context_parallel_group()
        mixer = forest.model.layers[self.index].mixer
        name = self.index if mixer.cached and not mixer.lends else attention  # layers that share keys share the name
        entries = forest.joined(name, entries, keeps=mixer.cached is not None)

        def attend(query: Tensor, entries: Tensor) -> Tensor:
            if forest.key_order is not None:
                # Each CP rank keeps its own queries and sees all keys. Backward sums the keys' gradients over ranks.
                entries = tensor_parallel.gather_from_sequence_parallel_region(entries, group=group)
                entries = entries.index_select(0, forest.key_order)
            return self.kernels.attend(
                query, entries, forest.paths(attention), attention.scale, attention.window, sinks
            )

        # Attention keeps no more than its inputs and its output, unless it has gathered other ranks' keys.
        return attend(query, entries) if forest.key_order is None else self.recomputable(attend, query, entries)

    def run_delta_net(self, inputs: DeltaInputs) -> Tensor:
        """A recurrence needs a row's tokens in order. So CP ranks trade their tokens for a share of the heads."""
        group = parallel_state.get_context_parallel_group()
        size = group.size()
        if size == 1:
            return self._scan(inputs)
        channels, taps, log_decay, strength, key_dim = inputs

        def to_local_heads(x: Tensor) -> Tensor:
            return tensor_parallel.all_to_all(group, x.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1))

        log_decay, strength = to_local_heads(torch.cat([log_decay, strength], 2)).chunk(2, 2)
        read = self._scan(
            DeltaInputs(to_local_heads(channels), taps.chunk(size)[group.rank()], log_decay, strength, key_dim)
        )
        return tensor_parallel.all_to_all(group, read).unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2)

    def _scan(self, inputs: DeltaInputs) -> Tensor:
        """Go on from the states at the held prefixes' exits. A prefix keeps those at its own."""
        forest, names = self._forest, [(self.index, name) for name in DeltaState._fields]
        before = None
        if forest.batch.exits or any(prefix.exits for prefix in forest.prefixes):
            at_exits = (
                [empty, *(prefix.read(name, inputs.channels) for prefix in forest.prefixes if prefix.exits)]
                for name, empty in zip(names, DeltaState.empty(inputs), strict=True)
            )
            before = DeltaState(*(torch.cat(parts).index_select(0, forest.root_exits) for parts in at_exits))
        read, after = forest_delta_net(inputs, forest.segmented, self.kernels, before)
        if forest.held and after:
            for name, tensor in zip(names, after, strict=True):
                read = forest.held.keep(name, tensor, read)
        return read
