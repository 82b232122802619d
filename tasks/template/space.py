"""Running a template: on one configuration, on its fallback, or as a design space that any strategy can search."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.choice import Chooser
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.tasks.search.context import SpaceGenerator
from tilewright.tasks.search.spaces import ChoiceSpace
from tilewright.tasks.template.config import ConfigSpace, FallbackConfigEntity
from tilewright.tasks.template.entities import Entity, InstantiationError
from tilewright.tasks.template.knobs import Knob, as_option

Template: TypeAlias = Callable[[Schedule, Any], object]


def instantiate(template: Template, workload: Workload, config: ConfigSpace | None = None) -> Schedule:
    """The schedule that `template` makes from `config`, or from its fallback configuration. `tw.build` compiles it."""
    return _run(template, Schedule(workload, 0), FallbackConfigEntity() if config is None else config)


def config_space(template: Template, workload: Workload) -> ConfigSpace:
    """The knobs that `template` defines when each of them takes its first entity."""
    space = ConfigSpace()
    template(Schedule(workload, 0), space)
    return space


class TemplateSpace(ChoiceSpace):
    """Each run decides the knobs as the template defines them, so a knob may exist only under another's value."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.name = f"template:{getattr(template, '__name__', type(template).__name__)}"
        self._defaults: dict[Workload, dict[str, Entity]] = {}

    def schedules(self, mod: Workload, chooser: Chooser | None, seed: int | None) -> list[Schedule]:
        if mod not in self._defaults:
            fallback = FallbackConfigEntity()
            with suppress(ValueError):  # an invalid fallback costs trial 0, and not the whole search
                self.template(Schedule(mod, 0), fallback)
            self._defaults[mod] = {name: fallback[name] for name in fallback}
        sch = Schedule(mod, seed, chooser=chooser)
        return [_run(self.template, sch, _SearchedConfig(sch, self._defaults[mod]))]

    def fallback_space(self) -> SpaceGenerator:
        return _FallbackSpace(self.template)


class _SearchedConfig(ConfigSpace):
    def __init__(self, sch: Schedule, defaults: Mapping[str, Entity]) -> None:
        super().__init__()
        self._sch, self._defaults = sch, defaults

    def _pick(self, name: str, knob: Knob) -> Entity:
        entity = knob.decide(name, self._sch.choose, self._defaults.get(name))
        _record_whole(self._sch, name, entity)
        return entity


class _FallbackSpace(TemplateSpace):
    """The fallback configuration exactly as the template sets it, even where that lies outside its own knobs."""

    def schedules(self, mod: Workload, chooser: Chooser | None, seed: int | None) -> list[Schedule]:
        sch, fallback = Schedule(mod, seed, chooser=chooser), FallbackConfigEntity()
        made = _run(self.template, sch, fallback)
        for name, knob in fallback.space_map.items():
            nearest = knob.decide(name, _take_default, fallback[name])
            if nearest.acts_like(fallback[name]):
                knob.decide(name, sch.choose, nearest)  # so that strategies can step on from here
            _record_whole(sch, name, fallback[name])
        return [made]


def _run(template: Template, sch: Schedule, config: ConfigSpace) -> Schedule:
    made = template(sch, config)
    if not config.valid():
        raise InstantiationError("; ".join(map(str, dict.fromkeys(config.errors))))
    return made if isinstance(made, Schedule) else sch


def _take_default(name: str, options: Sequence[Any], /, *, default: Any, ordered: bool) -> Any:
    return default


def _record_whole(sch: Schedule, name: str, entity: Entity) -> None:
    """A decision with one option, which only serves to store the knob's value under the knob's name."""
    if name not in sch.decisions:
        sch.choose(name, [as_option(entity.stored_value, "object")])
