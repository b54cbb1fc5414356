"""`torch_npu._inductor.config`. Programs assign to its attributes."""


class npugraph_trees:
    # Capture graphs that have CPU inputs too. Each value of those then gets a recording of its own.
    disable_cpu_input_check = False
