"""Fuses a product of one row with the vector operators around it.

A *prologue*, such as a norm or a gate, computes the row. Every program of the kernel repeats it, as
does every product that takes that row, which is cheaper than a launch. An *epilogue*, such as an
activation or a residual sum, is applied to each element of the result.
"""

import dataclasses
from collections.abc import Callable, Iterator

from anynpu.fusion import runs
from anynpu.fusion.formulas import Formula, template_of
from anynpu.fusion.options import Options
from anynpu.fusion.products import Product, ProductRecipe
from anynpu.fusion.tape import Tape
from anynpu.fusion.views import View
from anynpu.fusion.work import Fused, Launch

_LONGEST = 16  # prologue or epilogue


def absorb(
    products: list[Product],
    launches: list[Launch],
    candidates: set[Launch],
    tape: Tape,
    options: Options,
) -> dict[Launch, Fused]:
    """Each kernel, by the launch whose place it takes. `launches` are a whole piece."""
    written = {view for launch in launches for view in launch.writes if not view.transient}

    def is_constant(view: View) -> bool:
        """If so, a kernel may read it while the one before is still running."""
        return not view.transient and not any(map(view.overlaps, written))

    products = [each for each in products if is_constant(each.weights)]
    absorber = _Absorber(products, launches, candidates, tape, options)
    prologues = absorber.prologues()
    return {
        each.launch: _fused(each, prologues[each], absorber.epilogues[each], is_constant)
        for each in products
    }


class _Absorber:
    def __init__(
        self,
        products: list[Product],
        launches: list[Launch],
        candidates: set[Launch],
        tape: Tape,
        options: Options,
    ) -> None:
        self._products = {each.launch: each for each in products}
        self._launches, self._candidates = launches, candidates
        self._users, self._options = tape.users, options
        self._position = {launch: position for position, launch in enumerate(launches)}
        self.epilogues = {each: max(self._epilogues(each), key=len) for each in products}

    def prologues(self) -> dict[Product, list[Launch]]:
        """A launch is absorbed only if all that read its result are, so that need not be stored."""
        absorbed = self._candidates.difference(*self.epilogues.values())
        while True:
            refused: set[Launch] = set()
            prologues = {
                each: self._prologue(each, absorbed, refused) for each in self._products.values()
            }
            kept = set[Launch]().union(*prologues.values()) - refused
            for product, prologue in prologues.items():
                kept -= {each for each in prologue if not self._can_wait(each, prologue, product)}
            kept = {each for each in kept if self._dissolves(each.writes[0], kept)}
            if kept == absorbed:
                return prologues
            absorbed = kept

    def _prologue(
        self, product: Product, absorbed: set[Launch], refused: set[Launch]
    ) -> list[Launch]:
        found: list[Launch] = []
        needed, size = [product.x], product.x.numel
        while needed:
            transient = needed.pop(0).transient
            for launch in self._users.get(transient, []):
                is_source = (
                    launch in absorbed
                    and launch.writes[:1]
                    and launch.writes[0].transient == transient
                )
                if (
                    not is_source
                    or launch in found
                    or self._position[launch] > self._position[product.launch]
                ):
                    continue
                if len(found) < _LONGEST and template_of(launch, size, may_reduce=True):
                    found.append(launch)
                    needed += launch.reads
                else:
                    refused.add(launch)  # so no other product may absorb it either
        return sorted(found, key=self._position.__getitem__)

    def _can_wait(self, launch: Launch, prologue: list[Launch], product: Product) -> bool:
        last = self._position[product.launch] + len(self.epilogues[product])
        passed = [
            each
            for each in self._launches[self._position[launch] : last + 1]
            if each not in prologue
        ]
        return (
            not runs.why_apart(launch, product.launch, self._options)
            and all(self._users.get(each.transient) == [launch] for each in launch.writes[1:])
            and not any(each.overwrites(view) for each in passed for view in launch.reads)
        )

    def _dissolves(self, result: View, absorbed: set[Launch]) -> bool:
        def needs_no_memory(user: Launch) -> bool:
            views = [
                each for each in user.reads + user.writes if each.transient == result.transient
            ]
            if product := self._products.get(user):
                return len(views) == 1 and product.x.as_vector() == result.as_vector()
            return user in absorbed and all(
                each.as_vector() == result.as_vector() for each in views
            )

        return bool(result.transient) and all(map(needs_no_memory, self._users[result.transient]))

    def _epilogues(self, product: Product) -> Iterator[list[Launch]]:
        """Those that leave only one result to be stored."""
        yield []
        first = self._position[product.launch] + 1
        members, results, operands = [product.launch], [product.out], []
        for launch in self._launches[first : first + _LONGEST]:
            is_chained = (
                launch in self._candidates
                and not runs.why_apart(product.launch, launch, self._options)
                and template_of(launch, product.out.numel, may_reduce=False)
                and launch.writes[0].numel == product.out.numel
                and any(view.overlaps(each) for view in launch.reads for each in results)
            )
            operands += launch.reads
            results += launch.writes
            if not is_chained or any(
                _clash(view, each) for view in operands + results for each in results
            ):
                return
            members.append(launch)
            out = results[-1]
            are_private = all(
                each.as_vector() == out.as_vector()
                or (each.transient and set(self._users[each.transient]) <= set(members))
                for each in results
            )
            if are_private and not any(map(out.overlaps, product.launch.reads)):
                yield members[1:]


def _clash(first: View, second: View) -> bool:
    return first.overlaps(second) and first.as_vector() != second.as_vector()


def _fused(
    product: Product,
    prologue: list[Launch],
    epilogue: list[Launch],
    is_constant: Callable[[View], bool],
) -> Fused:
    before, after = Formula(product.x.numel), Formula(product.out.numel)
    for launch in prologue:
        before.apply(launch)
    bias = f" + {after.value(product.bias)}" if product.bias else ""
    after.assign(product.out, f"tl.sum(terms, 1){bias}")
    for launch in epilogue:
        after.apply(launch)
    out = (epilogue[-1].writes[0] if epilogue else product.out).as_vector()
    assert out
    lines_before, lines_after = before.returning(product.x, is_constant), after.returning(out)
    inputs, addends = (tuple(view.layout for view in each.operands) for each in (before, after))
    weights = product.weights
    return dataclasses.replace(
        product.fused(),
        reads=[weights, *before.operands, *after.operands],
        writes=[out],
        members=[*prologue, product.launch, *epilogue],
        recipe=ProductRecipe(
            1, weights.layout, inputs, addends, out.layout, lines_before, lines_after
        ),
    )
