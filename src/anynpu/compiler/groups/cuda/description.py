"""All that tuning needs to know of a kernel. It travels in the kernel's source, as one comment."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from anynpu.compiler.groups.features import Feature, group_count
from anynpu.compiler.groups.plan import block_of, is_reduction

Config = dict[str, int]  # tiles, num_warps, and RSPLIT if the kernel can split
# For each of a kernel's arguments, a number, or a tensor's dtype and its span in elements.
Sample = list[Any]

_MARK = "# shape groups: "
_COMMENT = re.compile(rf"^{_MARK}(.*)\n", re.M)


class Group(NamedTuple):
    candidates: dict[str, int]  # variants, with their grid targets. The first is the best guess.
    sample: Sample | None


class Description(NamedTuple):
    key: str
    features: list[Feature]
    axis_arguments: dict[str, int]
    grid_axes: list[str]
    counters: tuple[int, int] | None  # for a split, zero this argument's first so many bytes
    variants: dict[str, Config]
    groups: dict[int, Group]  # those that are reachable

    def as_comment(self) -> str:
        return f"{_MARK}{json.dumps(self)}\n"

    @classmethod
    def in_source(cls, source: str) -> "Description | None":
        if not (comment := _COMMENT.search(source)):
            return None
        stored = cls(*json.loads(comment[1]))
        return stored._replace(
            features=[
                Feature(name, source, tuple(axes), tuple(buckets))
                for name, source, axes, buckets in stored.features
            ],
            groups={int(group): Group(*fields) for group, fields in stored.groups.items()},
        )

    def plan(
        self, winners: Mapping[int, str], load_meta: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, Any]:
        policies, best = {}, {}
        for group, variant in winners.items():
            target = self.groups[group].candidates[variant]
            policies[name := f"{variant}/{target}"] = self._policy(self.variants[variant], target)
            best[str(group)] = {"variant_id": variant, "policy_id": name}
        features = tuple(feature._asdict() for feature in self.features)
        return {
            "variants": {
                name: {"config": config, "load_meta": load_meta.get(name, {})}
                for name, config in self.variants.items()
            },
            "variant_order": tuple(self.variants),
            "policies": policies,
            "best_by_group": best,
            "runtime_block_append_order": (),
            "grid_blocks": tuple(map(block_of, self.grid_axes)),
            "folds_grid": True,
            "group_id_count": group_count(self.features),
            "reachable_group_ids": tuple(winners),
            "group_features": features,
            "feature_sources": tuple(
                {key: value for key, value in each.items() if key != "buckets"} for each in features
            ),
            "feature_arg_indices": tuple(
                tuple(self.axis_arguments[axis] for axis in feature.axis_names)
                for feature in self.features
            ),
            "axis_arg_indices": self.axis_arguments,
            "barrier_counters": self.counters,
        }

    def _policy(self, config: Config, grid_target: int) -> dict[str, Any]:
        tiles = [block_of(axis) for axis in self.grid_axes if not is_reduction(axis)]
        rules = []
        for axis in filter(is_reduction, self.grid_axes):
            rule = {"op": "ceildiv", "axis_name": axis, "block_sub": config[block_of(axis)]}
            shares = {"shares": tiles[0]} if splits(config) else {}
            rules.append((block_of(axis), tuple((rule | shares).items())))
        return {
            "grid_target": grid_target,
            "static_blocks": tuple((block, config[block]) for block in tiles),
            "runtime_block_rules": tuple(rules),
        }


def splits(config: Mapping[str, Any]) -> bool:
    return config.get("RSPLIT", 1) > 1


def without_description(source: str) -> str:
    return _COMMENT.sub("", source)


def label(config: Config) -> str:
    tiles = "×".join(str(size) for name, size in config.items() if name.endswith("BLOCK"))  # noqa: RUF001
    return f"{tiles}/{config['num_warps']}w{' split' if splits(config) else ''}"
