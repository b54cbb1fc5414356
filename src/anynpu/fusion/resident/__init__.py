"""Plans one resident kernel for each stretch of a graph that it can compute.

form.py   the typed form of such a kernel
stretches.py   which launches it takes
lowering.py, pointwise.py, indexing.py, products.py, attention.py   what each of those defines
definitions.py, bodies.py   the terms in which they say so
write_backs.py   which copies are put off
storing.py   which definitions go through memory
staging.py   the stage that computes each of those
phases.py   where the barriers stand, and where values lie between them
"""
