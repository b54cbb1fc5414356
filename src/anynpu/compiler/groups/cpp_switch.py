"""C++ that chooses as features.py and plan.py do."""

from collections.abc import Mapping, Sequence

from anynpu.compiler.groups.features import Feature
from anynpu.compiler.groups.plan import MOST_PROGRAMS_DOWN, Plan, Policy, axis_of, is_reduction

_CEILDIV = "auto ceildiv = [](int64_t total, int64_t part) { return (total + part - 1) / part; };"
_RUNTIME_BLOCK = """\
auto resolve_grouped_runtime_block = [&](int64_t axis_numel, int64_t grid_target, int64_t block_sub) {
    if (axis_numel <= 0) return int64_t(1);
    int64_t total_subblocks = ceildiv(axis_numel, block_sub);
    int64_t program_subblocks = ceildiv(total_subblocks, grid_target);
    int64_t effective_grid = ceildiv(total_subblocks, program_subblocks);
    return ceildiv(axis_numel, effective_grid);
};"""  # noqa: E501


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def switch(
    features: Sequence[Feature], values: Sequence[str], cases: Mapping[int, Sequence[str]]
) -> list[str]:
    """Runs the case of the group that `values`, an expression for each feature, are in."""
    lines, digits, weight = [], [], 1
    for number, (feature, value) in enumerate(zip(features, values, strict=True)):
        name = f"grouped_feature_{number}"
        lines.append(f"const int64_t {name} = {value};")
        bucket = " + ".join(f"({name} > {limit})" for limit in feature.buckets)
        digits.append(f"{weight} * ({bucket})")
        weight *= len(feature.buckets) + 1
    lines += [
        f"const int64_t grouped_group_id = {' + '.join(digits)};",
        "switch (grouped_group_id) {",
    ]
    for group, body in cases.items():
        lines += [f"case {group}: {{", *indented([*body, "break;"]), "}"]
    return [
        *lines,
        "default:",
        '    throw std::runtime_error("These sizes select shape group " +',
        '        std::to_string(grouped_group_id) + ", which is unreachable.");',
        "}",
    ]


def choose(plan: Plan, arguments: Sequence[str], most_programs: str) -> list[str]:
    """Sets `grouped_variant`, a position in `plan.variants`, each block, and `grid_0` to `grid_2`.

    A shared grid target is cut to `most_programs`, since the device may not be the one that tuned.
    """
    sizes = {axis: arguments[place] for axis, place in plan.axis_arguments.items()}
    policies = [choice.policy for choice in plan.choices.values()]
    blocks = dict.fromkeys([*plan.passed_blocks, *plan.grid_blocks])
    blocks |= {block: None for policy in policies for block in policy.static_blocks}
    blocks |= {policy.rule.block: None for policy in policies if policy.rule}
    lines = [_CEILDIV] if blocks else []
    if plan.passed_blocks or any(policy.rule for policy in policies):
        lines += _RUNTIME_BLOCK.splitlines()
    lines += ["int grouped_variant = 0;", *(f"int64_t {block} = 1;" for block in blocks)]
    cases = {
        group: [
            f"grouped_variant = {list(plan.variants).index(variant)};",
            *_set_blocks(policy, sizes, most_programs),
        ]
        for group, (variant, policy) in plan.choices.items()
    }
    values = [" * ".join(arguments[i] for i in places) for places in plan.feature_arguments]
    return [*lines, *switch(plan.features, values, cases), *_grid(plan, sizes)]


def _set_blocks(policy: Policy, sizes: Mapping[str, str], most_programs: str) -> list[str]:
    lines = [f"{block} = {value};" for block, value in policy.static_blocks.items()]
    if rule := policy.rule:
        target = str(policy.grid_target)
        if other := rule.shared_with:
            programs = f"std::max<int64_t>(1, ceildiv({sizes[axis_of(other)]}, {other}))"
            target = f"std::min<int64_t>({target}, {most_programs})"
            target = f"std::max<int64_t>(1, {target} / {programs})"
        size = sizes[axis_of(rule.block)]
        lines += [f"{rule.block} = resolve_grouped_runtime_block({size}, {target}, {rule.tile});"]
    return lines


def _grid(plan: Plan, sizes: Mapping[str, str]) -> list[str]:
    counts = ["1", "1", "1"]
    for dimension, block in enumerate(plan.grid_blocks):
        counts[dimension] = f"ceildiv({sizes[axis_of(block)]}, {block})"
        if is_reduction(axis_of(block)):
            counts[dimension] = f"std::max<int64_t>(1, {counts[dimension]})"
    lines = [f"uint32_t grid_{dimension} = {count};" for dimension, count in enumerate(counts)]
    if plan.folds_grid:
        lines += [
            f"if (grid_1 > {MOST_PROGRAMS_DOWN}) {{",
            f"    grid_2 = ceildiv(grid_1, {MOST_PROGRAMS_DOWN});",
            "    grid_1 = ceildiv(grid_1, grid_2);",
            "}",
        ]
    return lines
