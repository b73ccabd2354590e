"""LSTM and GRU layers over sequences of one length.

CANN documents that these kernels apply no dropout. Their backward kernels run the layer again here,
under autograd, and do not read the gates that the forward kernel saved.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gradfuzz.emulator.errors import NotEmulated
from gradfuzz.emulator.rows import aclop_row, row
from gradfuzz.model.pytorch import F, Tensor, torch

Tensors = Sequence[Tensor]
# From the input's and the hidden state's share of the gates, and the state: the next state, whose
# first entry is the output, and what is saved for the backward kernel.
Cell = Callable[[Tensor, Tensor, Tensors], tuple[Tensors, Tensors]]


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    admit, forget, emit = admit.sigmoid(), forget.sigmoid(), emit.sigmoid()
    candidate = candidate.tanh()
    memory = forget * state[1] + admit * candidate
    hidden = emit * memory.tanh()
    return (hidden, memory), (admit, candidate, forget, emit, hidden, memory, memory.tanh())


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, -1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    hidden = new.lerp(state[0], update)
    return (hidden,), (reset, update, new, hidden_new, hidden)


def _scan(
    cell: Cell, x: Tensor, weights: Tensors, state: Tensors, reverse: bool = False
) -> tuple[Tensor, Tensors, Tensors]:
    """One layer in one direction: its output, its last state, and what is saved at each step."""
    input_weight, hidden_weight, *biases = weights
    input_bias, hidden_bias = [*biases, None, None][:2]
    steps = []
    for element in x.flip(0) if reverse else x:
        from_input = F.linear(element, input_weight, input_bias)
        state, saved = cell(from_input, F.linear(state[0], hidden_weight, hidden_bias), state)
        steps.append((state[0], *saved))
    output, *saved = map(torch.stack, zip(*(steps[::-1] if reverse else steps), strict=True))
    return output, state, saved


def _network(
    cell: Cell,
    x: Tensor,
    weights: Tensors,
    states: Tensors,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensors, list[list[Tensor]]]:
    """The output and the last states; then what is saved, with an entry for each scan."""
    directions = 2 if bidirectional else 1
    per_scan = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    scans = []
    for index in range(layers * directions):
        own_weights = weights[index * per_scan : (index + 1) * per_scan]
        first_state = [state[index] for state in states]
        scans.append(_scan(cell, x, own_weights, first_state, reverse=index % directions == 1))
        if len(scans) % directions == 0:
            x = torch.cat([output for output, _, _ in scans[-directions:]], -1)
    _, last_states, saved = zip(*scans, strict=True)
    output = x.transpose(0, 1) if batch_first else x
    results = output, *map(torch.stack, zip(*last_states, strict=True))
    return results, list(map(list, zip(*saved, strict=True)))


def _gradients(
    forward: Callable[[], Tensors], inputs: Tensors, upstream: Sequence[Tensor | None]
) -> Tensors:
    """The gradients of the `inputs` that `forward` uses. An absent upstream gradient is zero."""

    def differentiate() -> Tensors:
        for tensor in inputs:
            tensor.requires_grad_()
        pairs = zip(forward(), upstream, strict=True)
        total: Any = sum((result * grad).sum() for result, grad in pairs if grad is not None)
        return torch.autograd.grad(total, inputs)

    # The thread that launches a kernel is already below autograd, and a new one is not.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(differentiate).result()


def _require_unpacked(lengths: Tensor | None) -> None:
    if lengths is not None and lengths.ndim and lengths.numel():
        raise NotEmulated("packed sequences")


def _lstm(
    x: Tensor,
    weights: Tensors,
    states: Tensors,
    lengths: Tensor | None,
    layers: int,
    train: bool,
    *order: bool,
) -> tuple[Any, ...]:
    _require_unpacked(lengths)
    results, saved = _network(_lstm_cell, x, weights, states, layers, *order)
    return *results, *(saved if train else [None] * len(saved))


def _gru(
    x: Tensor,
    weights: Tensors,
    state: Tensor,
    lengths: Tensor | None,
    layers: int,
    train: bool,
    *order: bool,
) -> tuple[Any, ...]:
    _require_unpacked(lengths)
    results, saved = _network(_gru_cell, x, weights, [state], layers, *order)
    return *results, *(saved if train else [None] * len(saved))


def _lstm_backward(x: Tensor, states: Tensors, weights: Tensors, *others: Any) -> tuple[Any, ...]:
    *upstream, lengths, layers, bidirectional, batch_first = others
    _require_unpacked(lengths)

    def forward() -> Tensors:
        return _network(_lstm_cell, x, weights, states, layers, bidirectional, batch_first)[0]

    grads = _gradients(forward, [x, *states, *weights], upstream)
    return *grads[:3], list(grads[3:])


def _gru_backward(x: Tensor, weights: Tensors, state: Tensor, *others: Any) -> tuple[Any, ...]:
    *upstream, lengths, layers, bidirectional, batch_first = others
    _require_unpacked(lengths)

    def forward() -> Tensors:
        return _network(_gru_cell, x, weights, [state], layers, bidirectional, batch_first)[0]

    grads = _gradients(forward, [x, state, *weights], upstream)
    return *grads[:2], list(grads[2:])


# The lengths, has_biases, the layers, dropout, train, bidirectional and batch_first.
_OPTIONS = "tensor _bool int _double bool bool bool"

row("LSTM", f"tensor tensors tensors {_OPTIONS} out out out" + " outs" * 7, _lstm)
row("GRU", f"tensor tensors tensor {_OPTIONS} out out" + " outs" * 5, _gru)
row(
    "LstmBackward",
    "tensor tensors tensors tensor tensor tensor"
    + " _tensors" * 7
    + " tensor _bool int _double _bool bool bool _bools out out out outs",
    _lstm_backward,
)
row(
    "GRUBackward",
    "tensor tensors tensor tensor tensor"
    + " _tensors" * 5
    + " tensor _bool int bool bool out out outs",
    _gru_backward,
)


def _joined_lstm(
    x: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor, memory: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    """The aclop kernels are one layer, with one transposed weight for the input and the state."""
    weights = weight.T.tensor_split([x.shape[-1]], 1)
    state = [each.reshape(x.shape[1], -1) for each in (hidden, memory)]
    return _scan(_lstm_cell, x, (*weights, bias), state)


def _dynamic_rnn(
    x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None, *state: Tensor, **_: Any
) -> tuple[Tensor, ...]:
    _require_unpacked(lengths)
    output, _state, (*gates, hidden, memory, squashed) = _joined_lstm(x, weight, bias, *state)
    return output, hidden, memory, *gates, squashed


def _dynamic_rnn_backward(*inputs: Tensor, **_: Any) -> Tensors:
    x, weight, bias, _output, hidden, memory, _hiddens, _memories = inputs[:8]
    upstream, lengths = inputs[8:11], inputs[16]
    _require_unpacked(lengths)

    def forward() -> Tensors:
        output, state, _saved = _joined_lstm(x, weight, bias, hidden, memory)
        return output, *state

    return _gradients(forward, [weight, bias, x, hidden, memory], upstream)


aclop_row("DynamicRNN", _dynamic_rnn)
aclop_row("DynamicRNNGrad", _dynamic_rnn_backward)
