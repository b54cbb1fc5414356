"""The parts of `torch.npu`: devices, streams, memory, random numbers and mixed precision."""
