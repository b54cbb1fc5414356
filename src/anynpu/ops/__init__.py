"""The operators of `torch.ops.npu`."""


def register() -> None:
    pass
