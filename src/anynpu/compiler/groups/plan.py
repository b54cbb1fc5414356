"""What each group of a kernel launches: a *variant*, which is compiled, under a *policy*, which
gives its blocks. A block is how much of an axis one program takes.

Generated code holds a plan as a plain dict. docs/shape-groups.md lists its keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anynpu.compiler.groups.features import SOURCES, Feature, group_count, group_id

# CUDA's limit. A kernel that folds its grid finds the rest of the second dimension in the third.
MOST_PROGRAMS_DOWN = 65535
# What C++ needs to load a winner.
LOAD_META = ("cubin_path", "mangled_name", "shared_mem")


class PlanError(RuntimeError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"grouped_candidate_plan[{key!r}]: {problem}.")


def ceildiv(total: int, part: int) -> int:
    return -(-total // part)


def runtime_block(size: int, grid_target: int, tile: int) -> int:
    """Shares an axis evenly among at most `grid_target` programs, none with less than a tile."""
    if grid_target <= 0 or tile <= 0:
        raise ValueError(f"The grid target and the tile must be positive: {grid_target}, {tile}.")
    if size <= 0:
        return 1
    tiles = ceildiv(size, tile)
    programs = ceildiv(tiles, ceildiv(tiles, grid_target))
    return ceildiv(size, programs)


def axis_of(block: str) -> str:
    return block.removesuffix("BLOCK").lower()


def block_of(axis: str) -> str:
    return f"{axis.upper()}BLOCK"


def is_reduction(axis: str) -> bool:
    return axis.startswith("r")


class Rule(NamedTuple):
    """A block that is worked out at each launch."""

    block: str
    tile: int
    shared_with: str | None  # a block whose programs count towards the grid target too


class Policy(NamedTuple):
    grid_target: int
    static_blocks: Mapping[str, int]
    rule: Rule | None


class Choice(NamedTuple):
    variant: str
    policy: Policy


@dataclass(frozen=True)
class Plan:
    features: tuple[Feature, ...]
    feature_arguments: tuple[tuple[int, ...], ...]  # positions in the kernel's signature
    axis_arguments: Mapping[str, int]
    passed_blocks: tuple[str, ...]  # which the kernel takes as its last arguments
    grid_blocks: tuple[str, ...]
    folds_grid: bool
    choices: Mapping[int, Choice]
    variants: Mapping[str, Mapping[str, Any]]  # only those that win a group

    @classmethod
    def parse(cls, plan: Mapping[str, Any], primary_axis: str | None = None) -> "Plan":
        features, feature_arguments = _features(plan)
        axes = _get(plan, "axis_arg_indices", Mapping)
        passed = tuple(_get(plan, "runtime_block_append_order", Sequence))
        grid = tuple(plan.get("grid_blocks", passed))
        choices = _choices(plan, group_count(features), primary_axis)
        for policy in (choice.policy for choice in choices.values()):
            for block in (*passed, *grid):
                if block not in policy.static_blocks and block != (policy.rule or [None])[0]:
                    raise PlanError("policies", f"one gives {block} no value")
        for block in grid:
            if axis_of(block) not in axes:
                raise PlanError("axis_arg_indices", f"it lacks the axis of {block}")
        winners = {choice.variant for choice in choices.values()}
        folds = bool(plan.get("folds_grid"))
        variants = _variants(plan, winners)
        return cls(features, feature_arguments, axes, passed, grid, folds, choices, variants)

    def group_of(self, arguments: Sequence[Any]) -> int:
        values = []
        for places in self.feature_arguments:
            value = 1
            for place in places:
                value *= arguments[place]
            values.append(value)
        return group_id(self.features, values)

    def choose(self, arguments: Sequence[Any]) -> Choice:
        choice = self.choices.get(group := self.group_of(arguments))
        if choice is None:
            raise RuntimeError(f"These sizes select shape group {group}, which is unreachable.")
        return choice

    def blocks(self, policy: Policy, arguments: Sequence[Any]) -> dict[str, int]:
        blocks = dict(policy.static_blocks)
        if rule := policy.rule:
            target = policy.grid_target
            if other := rule.shared_with:
                programs = ceildiv(self._size(other, arguments), blocks[other])
                target = max(1, target // max(1, programs))
            blocks[rule.block] = runtime_block(self._size(rule.block, arguments), target, rule.tile)
        return blocks

    def grid(self, policy: Policy, arguments: Sequence[Any]) -> tuple[int, int, int]:
        blocks, counts = self.blocks(policy, arguments), [1, 1, 1]
        for dimension, block in enumerate(self.grid_blocks):
            # A reduction of nothing still has a result to write.
            least = int(is_reduction(axis_of(block)))
            counts[dimension] = max(least, ceildiv(self._size(block, arguments), blocks[block]))
        across, down, deep = counts
        if self.folds_grid and down > MOST_PROGRAMS_DOWN:
            deep = ceildiv(down, MOST_PROGRAMS_DOWN)
            down = ceildiv(down, deep)
        return across, down, deep

    def _size(self, block: str, arguments: Sequence[Any]) -> int:
        return arguments[self.axis_arguments[axis_of(block)]]


def _get(holder: Any, key: str, kind: Any = object) -> Any:
    if not isinstance(holder, Mapping) or key not in holder:
        raise PlanError(key, "it is missing")
    if not isinstance(holder[key], kind):
        raise PlanError(key, f"it must be of type {kind.__name__}, but is {holder[key]!r}")
    return holder[key]


def _features(plan: Mapping[str, Any]) -> tuple[tuple[Feature, ...], tuple[tuple[int, ...], ...]]:
    features = []
    for given in _get(plan, "group_features", Sequence):
        name, source, axes, buckets = (_get(given, key) for key in Feature._fields)
        source = "axis" if source == "primary_axis" else source
        if source not in SOURCES:
            raise PlanError("source", f"it must be one of {SOURCES}, but is {source!r}")
        if not buckets or list(buckets) != sorted(set(buckets)):
            raise PlanError("buckets", f"they must be one or more rising limits, not {buckets!r}")
        features.append(Feature(name, source, tuple(axes), tuple(buckets)))
    for key in ("feature_sources", "feature_arg_indices"):
        if (count := len(_get(plan, key, Sequence))) != len(features):
            raise PlanError(key, f"it has {count} entries for {len(features)} group_features")
    if (count := _get(plan, "group_id_count", int)) != group_count(features):
        raise PlanError("group_id_count", f"the buckets make {group_count(features)}, not {count}")
    return tuple(features), tuple(map(tuple, plan["feature_arg_indices"]))


def _choices(plan: Mapping[str, Any], count: int, primary_axis: str | None) -> dict[int, Choice]:
    best, choices = _get(plan, "best_by_group", Mapping), {}
    if not best:
        raise PlanError("best_by_group", "it is empty, so the kernel has not been tuned")
    for group in _get(plan, "reachable_group_ids", Sequence):
        if group not in range(count):
            raise PlanError("reachable_group_ids", f"{group!r} is not one of {count} groups")
        if (winner := best.get(str(group))) is None:
            raise PlanError("best_by_group", f"it lacks the reachable group '{group}'")
        policy = _get(_get(plan, "policies"), _get(winner, "policy_id"))
        axes = plan["axis_arg_indices"]
        choices[group] = Choice(_get(winner, "variant_id"), _policy(policy, axes, primary_axis))
    return choices


def _policy(policy: Mapping[str, Any], axes: Mapping[str, int], primary_axis: str | None) -> Policy:
    target, static = _get(policy, "grid_target", int), dict(_get(policy, "static_blocks", Sequence))
    rules = _get(policy, "runtime_block_rules", Sequence)
    if not all(isinstance(block, int) and block > 0 for block in static.values()):
        raise PlanError("static_blocks", f"they must be positive integers, but are {static}")
    if not rules:
        return Policy(target, static, None)
    if len(rules) > 1:
        raise PlanError("runtime_block_rules", f"a policy has at most one, not {len(rules)}")
    block, rule = rules[0][0], dict(rules[0][1])
    axis, tile, shared = _get(rule, "axis_name"), _get(rule, "block_sub", int), rule.get("shares")
    if _get(rule, "op") != "ceildiv":
        raise PlanError("op", f"it must be 'ceildiv', but is {rule['op']!r}")
    if axis not in axes:
        raise PlanError("axis_arg_indices", f"it lacks {axis!r}, the axis of a rule")
    if block != block_of(primary_axis or axis) or axis != axis_of(block):
        raise PlanError("runtime_block_rules", f"{block} is not the block of the primary axis")
    if shared and shared not in static:
        raise PlanError("shares", f"{shared} is not one of the policy's static_blocks")
    for key, value in (("grid_target", target), ("block_sub", tile)):
        if value <= 0:
            raise PlanError(key, f"it must be positive, but is {value}")
    return Policy(target, static, Rule(block, tile, shared))


def _variants(plan: Mapping[str, Any], winners: set[str]) -> dict[str, Mapping[str, Any]]:
    order, variants = _get(plan, "variant_order", Sequence), _get(plan, "variants")
    if missing := winners.difference(order):
        raise PlanError("variant_order", f"it lacks the winner {min(missing)!r}")
    return {name: _get(variants, name, Mapping) for name in order if name in winners}
