"""A feature is a size that is cut into buckets, and a group is one bucket of each feature."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

SOURCES = ("outer_product", "reduction_product", "axis")
_LARGEST_SIZE = 2**62


class Feature(NamedTuple):
    """The product of some axes. `buckets` are inclusive upper limits, and an open one follows."""

    name: str
    source: str
    axis_names: tuple[str, ...]
    buckets: tuple[int, ...]

    def limits(self, bucket: int) -> tuple[int, int | None]:
        """The bucket holds the values above the first limit, up to the second."""
        edges: tuple[int | None, ...] = (*self.buckets, None)
        return (0, *self.buckets)[bucket], edges[bucket]

    def representative(self, bucket: int, value_at: Callable[[int], int]) -> int | None:
        """The size at which to time a bucket, or None if no size gives a value in it.

        That is the largest in a closed bucket, and twice the limit in the open one. `value_at`
        gives the feature's value at a size, and never falls as the size grows.
        """
        low, high = self.limits(bucket)
        end = 1
        while end < _LARGEST_SIZE and value_at(end) <= (high or 2 * low):
            end *= 2
        sizes = range(1, end + 1)
        if high is None:
            size = min(bisect.bisect_left(sizes, 2 * low, key=value_at) + 1, sizes[-1])
        else:
            size = bisect.bisect_right(sizes, high, key=value_at)
        return size if size and value_at(size) > low else None


def group_count(features: Sequence[Feature]) -> int:
    return math.prod(len(feature.buckets) + 1 for feature in features)


def group_id(features: Sequence[Feature], values: Sequence[int]) -> int:
    """The buckets as digits, of which the first feature's is the least significant."""
    group, weight = 0, 1
    for feature, value in zip(features, values, strict=True):
        group += weight * bisect.bisect_left(feature.buckets, value)
        weight *= len(feature.buckets) + 1
    return group


def buckets_of(features: Sequence[Feature], group: int) -> list[int]:
    buckets = []
    for feature in features:
        group, bucket = divmod(group, len(feature.buckets) + 1)
        buckets.append(bucket)
    return buckets
