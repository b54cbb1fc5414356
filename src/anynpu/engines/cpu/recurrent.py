"""Whole sequences as the CPU runs them: oneDNN for LSTM, one matmul of all inputs otherwise."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from anynpu.engines.recurrent import Recurrence, Results, layer_by_layer


def run(call: Recurrence, input: Tensor) -> Results | None:
    return None if call.batch_sizes else layer_by_layer(call, input.contiguous(), _layer)


def _layer(call: Recurrence, input: Tensor) -> Results:
    run_direction = _onednn if _suits_onednn(call, input) else _steps
    forward = run_direction(call.part(0, directions=1), input, reverse=False)
    if call.directions == 1:
        return forward
    backward = run_direction(call.part(1, directions=1), input, reverse=True)
    outputs, *states = zip(forward, backward, strict=True)
    return torch.cat(outputs, -1), *map(torch.cat, states)


def _suits_onednn(call: Recurrence, input: Tensor) -> bool:
    if call.kind != "lstm" or call.projection_size:
        return False
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if input.dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if input.dtype == torch.float16:
        return not torch.is_grad_enabled() and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return input.dtype == torch.float32


def _onednn(call: Recurrence, input: Tensor, reverse: bool) -> Results:
    weights = [weight.contiguous() for weight in call.weights]
    if not call.has_biases:
        weights += [weights[0].new_zeros(weights[0].size(0))] * 2
    output, hidden, cell, _ = torch.ops.aten.mkldnn_rnn_layer(
        input,
        *weights,
        *(state[0].contiguous() for state in call.states),
        reverse=reverse,
        batch_sizes=[],
        mode=call.mode,
        hidden_size=call.hidden_size,
        num_layers=1,
        has_biases=call.has_biases,
        bidirectional=False,
        batch_first=False,
        train=torch.is_grad_enabled(),
    )
    return output, hidden[None], cell[None]


def _steps(call: Recurrence, input: Tensor, reverse: bool) -> Results:
    input_weight, hidden_weight = call.weights[:2]
    input_bias, hidden_bias = call.weights[2:4] if call.has_biases else (None, None)
    steps = linear(input, input_weight, input_bias).unbind()
    hidden, cell = call.states[0][0], call.states[-1][0]
    outputs = []
    for from_input in reversed(steps) if reverse else steps:
        from_hidden = linear(hidden, hidden_weight, hidden_bias)
        if call.kind == "lstm":
            hidden, cell, _ = torch.ops.aten._thnn_fused_lstm_cell(from_input, from_hidden, cell)
            if call.projection_size:
                hidden = linear(hidden, call.weights[-1])
        elif call.kind == "gru":
            hidden, _ = torch.ops.aten._thnn_fused_gru_cell(from_input, from_hidden, hidden)
        else:
            total = from_hidden + from_input
            hidden = total.tanh_() if call.kind == "rnn_tanh" else total.relu_()
        outputs.append(hidden)
    output = torch.stack(outputs[::-1] if reverse else outputs)
    return (output, hidden[None], cell[None]) if call.kind == "lstm" else (output, hidden[None])
