"""Attention for inference: `npu_fused_infer_attention_score` and its relatives.

operators.py, paged.py   the operators, whose signatures are in arguments.py
contract.py      checks a call and describes it, with shapes.py, masks.py and quantization.py
description.py   that description
launch.py        gives it to reference.py, or to a kernel in cpu.py or cuda/
handlers.py      how graphs update the operators
"""
