"""The two dictionaries of `super_kernel_optimize`. docs/super-kernel.md says what each key does."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

log = logging.getLogger(__name__)

_CALL = "super_kernel_optimize"
_STRATEGIES = "aggressive_opt_strategies"
_EXTENSION = re.compile(r"([^=:,]+=[^=:]+(:[^=:,]+=[^=:]+)*)?")
_LONGEST_EXTENSION = 1024


@dataclass(frozen=True)
class _Integer:
    allowed: range
    default: int


_OFF, _ON = _Integer(range(2), 0), _Integer(range(2), 1)
_Table = Mapping[str, _Integer | type]

_OPTIMIZE: _Table = {
    "preload_code": _Integer(range(3), 1),
    "split_mode": _Integer(range(1, 5), 4),
    "stream_fusion": _ON,
    "auto_op_parallel": _OFF,
    "early_start": _OFF,
    "constant_codegen": _ON,
    "dcci_before_kernel_start": list,
    "dcci_after_kernel_end": list,
    "dcci_disable_on_kernel": list,
    "ubuf_lock_ignore_kernel": list,
    _STRATEGIES: dict,
    "opt_extend": str,
}
_AGGRESSIVE: _Table = {
    "task_breaker_bypass": _OFF,
    "value_breaker_bypass": _Integer(range(4), 0),
    "event_breaker_bypass": _OFF,
}
_DEBUG: _Table = {
    "debug_sync_all": _OFF,
    "debug_op_exec_trace": _OFF,
    "debug_cross_core_sync_check": _OFF,
    "debug_per_op_max_core_num": _OFF,
    "debug_extend": str,
}


@dataclass(frozen=True)
class Options:
    """Those that have an effect."""

    fuses_streams: bool
    reorders: bool
    starts_early: bool
    bakes_constants: bool
    passes_transfers: bool
    passes_paired_waits: bool
    passes_outside_waits: bool
    synchronizes: bool
    traces: bool
    keeps_members_apart: bool


def check(optimize_options: Any, debug_options: Any) -> None:
    _check("optimize_options", optimize_options, _OPTIMIZE)
    _check("debug_options", debug_options, _DEBUG)


def read(optimize_options: Any, debug_options: Any) -> Options:
    """Takes what has passed `check`."""
    optimize_options = optimize_options or {}
    values = (
        _values(optimize_options, _OPTIMIZE)
        | _values(optimize_options.get(_STRATEGIES, {}), _AGGRESSIVE)
        | _values(debug_options or {}, _DEBUG)
    )
    apart = bool(values["debug_per_op_max_core_num"])
    traces = apart or bool(values["debug_cross_core_sync_check"] or values["debug_op_exec_trace"])
    return Options(
        fuses_streams=bool(values["stream_fusion"]),
        reorders=bool(values["auto_op_parallel"]),
        starts_early=bool(values["early_start"]),
        bakes_constants=bool(values["constant_codegen"]),
        passes_transfers=bool(values["task_breaker_bypass"]),
        passes_paired_waits=bool(values["value_breaker_bypass"] & 1),
        passes_outside_waits=bool(values["value_breaker_bypass"] & 2),
        synchronizes=traces or bool(values["debug_sync_all"]),
        traces=traces,
        keeps_members_apart=apart,
    )


def _check(name: str, given: Any, table: _Table) -> None:
    if given is None:
        return
    if not isinstance(given, dict):
        raise RuntimeError(f"{_CALL}: {name} must be a dict or None, but got {given!r}")
    _check_entries(name, given, table)
    _check_entries(f"{name}[{_STRATEGIES!r}]", given.get(_STRATEGIES, {}), _AGGRESSIVE)
    for key, value in given.items():
        if isinstance(value, list) and not all(isinstance(each, str) for each in value):
            raise RuntimeError(f"{_CALL}: {name}[{key!r}] must hold only str, but got {value!r}")


def _check_entries(name: str, given: dict[Any, Any], table: _Table) -> None:
    for key in given:
        if key not in table:
            raise RuntimeError(
                f"{_CALL}: {name} has the unknown key {key!r}. Its keys are {', '.join(table)}."
            )
    for key, value in given.items():
        rule = table[key]
        kind = rule if isinstance(rule, type) else int
        if not isinstance(value, kind):
            raise RuntimeError(
                f"{_CALL}: {name}[{key!r}] must be of type {kind.__name__}, but got {value!r}"
            )


def _values(given: dict[str, Any], table: _Table) -> dict[str, int]:
    """As on a card, a value that is out of range is only logged."""
    values = {key: rule.default for key, rule in table.items() if isinstance(rule, _Integer)}
    for key, value in given.items():
        rule = table[key]
        if isinstance(rule, _Integer):
            if value in rule.allowed:
                values[key] = value
            else:
                message = "%s: %s must be from %d to %d, but is %d. It stays %d."
                log.warning(
                    message, _CALL, key, rule.allowed[0], rule.allowed[-1], value, rule.default
                )
        elif rule is str and (len(value) > _LONGEST_EXTENSION or not _EXTENSION.fullmatch(value)):
            message = "%s: %s is ignored. It must read k=v1,v2:k2=v3, in at most %d characters."
            log.warning(message, _CALL, key, _LONGEST_EXTENSION)
    return values
