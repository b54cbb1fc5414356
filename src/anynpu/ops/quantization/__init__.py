"""From floats to integers. integers.py has the rounding and the packing that others share."""
