"""One thread's share of a stage: the loops that are left to it, and the guards that keep it from others' work."""

from collections.abc import Mapping

from tilewright.kernels.backends.gpu.lower.launch import Launch
from tilewright.kernels.errors import ScheduleError
from tilewright.kernels.expr.nodes import Expr, Tensor
from tilewright.kernels.expr.normal import substitute
from tilewright.kernels.index.affine import Var, affine
from tilewright.kernels.lower.buffers import BufferLayout
from tilewright.kernels.lower.ir import LOCAL, SERIAL, Body, BufferStore
from tilewright.kernels.lower.levels import Level
from tilewright.kernels.lower.statements import Iteration, guarded, involving
from tilewright.kernels.schedule.regions import Nest
from tilewright.kernels.schedule.state import UNROLLED
from tilewright.kernels.target import Target

ELSEWHERE = "elsewhere"  # the kind of a level that is a place for other stages, but no loop of this thread


class Share:
    """`across` are the thread axes that the stage reduces over. All expressions are in terms of thread coordinates."""

    def __init__(self, nest: Nest, launch: Launch, layouts: Mapping[Tensor, BufferLayout], target: Target) -> None:
        self.nest, self.launch, self.layout = nest, launch, layouts[nest.result]
        self._iteration = iteration = Iteration(nest, layouts, target)
        self.hosting = {stage.at for stage in nest.graph.stages if stage.at is not None}
        used = {var for value in (*nest.axes.values(), *nest.guards, self.layout.base) for var in value.variables}
        used |= set(nest.counters.values())
        self.levels = self._with_virtual_threads([var for var in launch.virtual if var in used])
        self.term = substitute(iteration.term, launch.values)

        counters = self._by_axis([counter for counter in launch.axis_of if counter in used])
        reducing = {level.var for level in iteration.levels if level.reduces}
        self.across = [axis for axis, counter in counters.items() if counter in reducing]
        term_guards, element_guards = involving(iteration.guards, reducing)
        for axis, counter in counters.items():
            (term_guards if axis in self.across else element_guards).append(launch.within(counter))
        self.term_guards, self.element_guards = (
            [guard for guard in (each.substitute(launch.values) for each in guards) if guard.lo < 0]
            for guards in (term_guards, element_guards)
        )
        # Threads that differ only along these axes have the same results, so the first of them stores for all.
        alike = [thread for axis, thread in launch.threads.items() if axis not in counters or axis in self.across]
        self.store_guards = self.element_guards + [-affine(t) for t in alike if self.layout.buffer.scope != LOCAL]

    def store(self, value: Expr) -> BufferStore:
        """Of the finished `value`, after any epilogue."""
        (store,) = self._iteration.finish(value)
        assert isinstance(store, BufferStore)
        values = self.launch.values
        return BufferStore(store.buffer, store.index.substitute(values), substitute(store.value, values))

    def finish(self, value: Expr) -> Body:
        return guarded(self.store_guards, (self.store(value),))

    def _by_axis(self, counters: list[Var]) -> dict[str, Var]:
        found: dict[str, Var] = {}
        for counter in counters:
            axis = self.launch.axis_of[counter]
            if found.setdefault(axis, counter) is not counter:
                raise ScheduleError(
                    f"stage {self.nest.stage.name} runs under two loops that are bound to {axis}: "
                    f"{found[axis].name} and {counter.name}.",
                    'Bind one to another axis, or make the stage a cache of the scope "shared".',
                )
        return found

    def _with_virtual_threads(self, virtual: list[Var]) -> list[Level]:
        """Virtual threads advance together, so their loops sink to where the thread's own tile begins."""
        levels, start = [], 0
        for level in self._iteration.levels:
            if self.launch.is_bound(level.var) or level.var in virtual:
                level = level._replace(kind=ELSEWHERE)
            elif not level.static:
                level = level._replace(kind=SERIAL)
            levels.append(level)
            if level.loop in self.hosting or not level.static or (level.reduces and level.loop is not None):
                start = len(levels)
        return [*levels[:start], *(Level(var, UNROLLED, None) for var in virtual), *levels[start:]]


def own_loops(levels: list[Level]) -> list[Level]:
    return [level for level in levels if level.kind != ELSEWHERE]
