"""Shape groups: a dynamic kernel is tuned for each group of sizes, and picks at run time.

features.py    which group a size is in, and which size stands for a group
plan.py        what each group launches
cpp_switch.py  the same choice in C++
cpu.py         the cpu engine's two variants
cuda/          the cuda engine's variants, their tuning and their launch
session.py     the compilation under way
report.py      what was chosen, for people
"""
