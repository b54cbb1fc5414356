"""Sends whole-sequence LSTM, GRU and RNN calls to the engine.

PyTorch's composite operators use cuDNN or oneDNN only after asking which device a tensor is on,
and would take npu through the sequence one cell at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

KINDS = ("rnn_relu", "rnn_tanh", "lstm", "gru")

# The output, then the final states.
Results = tuple[Tensor, ...]

_library = torch.library.Library("aten", "IMPL")


@dataclass(frozen=True)
class Recurrence:
    """A call's arguments but for its input, which is packed or has time as its first dimension."""

    kind: str
    batch_sizes: list[int]  # empty unless the input is packed
    states: Sequence[Tensor]
    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    directions: int

    @property
    def mode(self) -> int:
        """The number by which cuDNN and oneDNN know the kind."""
        return KINDS.index(self.kind)

    @property
    def hidden_size(self) -> int:
        return self.states[-1].size(2)

    @property
    def projection_size(self) -> int:
        """0 unless this is an LSTM that projects its output."""
        size = self.states[0].size(2)
        return 0 if size == self.hidden_size else size

    @property
    def weights_per_cell(self) -> int:
        return 2 + 2 * self.has_biases + bool(self.projection_size)

    def part(self, index: int, directions: int) -> "Recurrence":
        """One layer, or one direction of a layer, as a call of its own."""
        cells = slice(index * directions, (index + 1) * directions)
        count = self.weights_per_cell
        return replace(
            self,
            states=[state[cells] for state in self.states],
            weights=self.weights[cells.start * count : cells.stop * count],
            layers=1,
            dropout=0.0,
            directions=directions,
        )


Runner = Callable[[Recurrence, Tensor], Results | None]


def layer_by_layer(
    call: Recurrence, input: Tensor, run_layer: Callable[[Recurrence, Tensor], Results]
) -> Results:
    final_states = []
    for layer in range(call.layers):
        if layer and call.dropout:
            input = torch.dropout(input, call.dropout, train=True)
        input, *states = run_layer(call.part(layer, call.directions), input)
        final_states.append(states)
    return input, *map(torch.cat, zip(*final_states, strict=True))


def register(run: Runner) -> None:
    for kind in KINDS:
        for overload in ("input", "data"):
            kernel = partial(_route, run, kind, overload)
            # Under both keys, so that autograd sees the calls inside.
            for key in ("AutogradPrivateUse1", "PrivateUse1"):
                _library.impl(f"{kind}.{overload}", kernel, key)
    # PyTorch has these for LSTM only. Without them a cell can be neither queued nor traced.
    _library.impl("_thnn_fused_gru_cell", _gru_cell_shapes, "Meta")
    _library.impl("_thnn_fused_gru_cell_backward", _gru_cell_backward_shapes, "Meta")


def _gru_cell_shapes(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, *_: Any) -> Results:
    batch, size = state.shape
    return state.new_empty(batch, size), state.new_empty(batch, 5 * size)


def _gru_cell_backward_shapes(grad: Tensor, _: Tensor, biased: bool) -> tuple[Tensor | None, ...]:
    batch, size = grad.shape
    gates = [grad.new_empty(batch, 3 * size) for _ in range(2)]
    biases = [grad.new_empty(3 * size) if biased else None for _ in range(2)]
    return *gates, grad.new_empty(batch, size), *biases


def _route(run: Runner, kind: str, overload: str, *arguments: Any) -> Results:
    operator = getattr(getattr(torch.ops.aten, kind), overload)
    if overload == "data":
        input, batch_sizes, states, weights, biased, layers, dropout, train, both_ways = arguments
        batch_first = False
    else:
        input, states, weights, biased, layers, dropout, train, both_ways, batch_first = arguments
        batch_sizes = None
    states = states if kind == "lstm" else [states]
    if any(type(t) not in (Tensor, torch.nn.Parameter) for t in (input, *states, *weights)):
        return operator.decompose(*arguments)  # it is being traced

    call = Recurrence(
        kind,
        [] if batch_sizes is None else batch_sizes.tolist(),
        states,
        weights,
        biased,
        layers,
        dropout if train else 0.0,
        directions=2 if both_ways else 1,
    )
    sequence = input.transpose(0, 1) if batch_first else input
    results = run(call, sequence) if _is_well_formed(call, sequence) else None
    if results is None:
        return operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *arguments)
    output, *final_states = results
    return output.transpose(0, 1) if batch_first else output, *final_states


def _is_well_formed(call: Recurrence, input: Tensor) -> bool:
    """The libraries trust their caller. PyTorch's loop says what is wrong with anything else."""
    cells = call.layers * call.directions
    if input.dim() != (2 if call.batch_sizes else 3) or input.numel() == 0 or cells < 1:
        return False
    batch = call.batch_sizes[0] if call.batch_sizes else input.size(1)
    return (
        len(call.states) == (2 if call.kind == "lstm" else 1)
        and all(state.shape[:-1] == (cells, batch) for state in call.states)
        and len({(t.dtype, t.device) for t in (input, *call.states, *call.weights)}) == 1
        and [weight.shape for weight in call.weights] == _weight_shapes(call, input.size(-1))
    )


def _weight_shapes(call: Recurrence, input_size: int) -> list[tuple[int, ...]]:
    gates = {"lstm": 4, "gru": 3}.get(call.kind, 1) * call.hidden_size
    output_size = call.projection_size or call.hidden_size
    others: list[tuple[int, ...]] = [(gates, output_size)]
    if call.has_biases:
        others += [(gates,), (gates,)]
    if call.projection_size:
        others.append((output_size, call.hidden_size))
    first = [(gates, input_size), *others] * call.directions
    later = [(gates, output_size * call.directions), *others] * call.directions
    return first + later * (call.layers - 1)
