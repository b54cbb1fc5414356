"""npu tensors in `torch.multiprocessing`."""

import pytest
import torch
import torch.multiprocessing

from torch_npu.multiprocessing import reductions


def serve(pipe):
    while (message := pipe.recv()) is not None:
        if isinstance(message, tuple):
            rebuild, arguments = message
            message = rebuild(*arguments[:6], 0, *arguments[7:])
        answer = (type(message), str(message.device), message.requires_grad, message.tolist())
        message.detach().mul_(10)
        torch.npu.synchronize()
        del message
        pipe.send(answer)


def test_another_process_gets_the_same_memory():
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    child = context.Process(target=serve, args=[theirs], daemon=True)
    child.start()
    theirs.close()

    def ask(message):
        pipe.send(message)
        return pipe.recv()

    whole = torch.arange(6.0, device="npu:1").view(2, 3)
    assert ask(whole[:, 1]) == (torch.Tensor, "npu:1", False, [1, 4])
    assert ask(whole[1]) == (torch.Tensor, "npu:1", False, [3, 40, 5])
    assert whole.tolist() == [[0, 10, 2], [30, 400, 50]]

    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16).npu())
    assert ask(reductions.reduce_tensor(weight)) == (torch.nn.Parameter, "npu:0", True, [1, 1])
    assert weight.tolist() == [10, 10]
    assert ask(torch.empty(0, 2).npu()) == (torch.Tensor, "npu:0", False, [])
    assert ask(torch.ones(1)) == (torch.Tensor, "cpu", False, [1])
    with pytest.raises(RuntimeError, match="non-leaf"):
        ask(weight * 2)

    grown = torch.arange(100.0, device="npu:1", out=whole.resize_(0))
    assert grown.tolist() == list(range(100))
    pipe.send(None)
    child.join(120)
    assert child.exitcode == 0
    torch.npu.ipc_collect()


@pytest.mark.only_on("cuda", reason="only its allocator records events as it frees")
def test_a_sender_exits_cleanly_before_its_tensor_is_released(run_python):
    run_python(
        """
        from multiprocessing.reduction import ForkingPickler
        import torch, torch_npu

        kept, dropped = (torch.ones(1024, device="npu") for _ in range(2))
        for tensor in (kept, dropped):
            tensor.record_stream(torch.npu.Stream())
            ForkingPickler.dumps(tensor)
        del tensor, dropped
        """
    )


@pytest.mark.only_on("cuda", reason="only there does each send wrap the memory's owner")
def test_a_tensor_that_was_sent_many_times_is_freed(run_python):
    run_python(
        """
        import torch, torch_npu
        from torch_npu.multiprocessing.reductions import reduce_tensor

        tensor = torch.ones(1024, device="npu")
        for _ in range(50_000):
            _, engine_arguments = reduce_tensor(tensor)[1][5]
            # As a receiver does when it drops the tensor.
            torch.UntypedStorage._release_ipc_counter_cuda(*engine_arguments[11:13])
        del tensor
        assert torch.npu.memory_allocated() == 0
        """
    )
