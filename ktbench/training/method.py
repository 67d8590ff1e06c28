"""The base of continual-learning methods: an Avalanche plugin with options and explicit state."""

import inspect
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar, get_origin

from avalanche.core import SupervisedPlugin
from pydantic import BaseModel, ConfigDict, Field, PydanticSchemaGenerationError, create_model
from pydantic.fields import FieldInfo

from ktbench.errors import KtbenchError, unknown_name
from ktbench.experiment.record import Regime
from ktbench.recipe import STRICT, validated

# A default goes through validation too, so that the 1 of a float option is a float.
_OPTIONS = STRICT | ConfigDict(validate_default=True)
HOOKS = frozenset(name for name in dir(SupervisedPlugin) if name.startswith(("before_", "after_")))


@dataclass(frozen=True)
class SearchSpace:
    """A tuple is a range, on a log scale if it is positive; a list holds the choices."""

    values: tuple[float, float] | list[Any]


def option(
    default: Any,
    help: str = "",
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    search: tuple[float, float] | list[Any] | None = None,
) -> Any:
    """Declare a method's option. `ktbench tune` tries the range or the choices in `search`."""
    field = Field(default, description=help, ge=minimum, le=maximum)
    if search is not None:
        field.metadata.append(SearchSpace(search))
    return field


class Method(SupervisedPlugin):
    """Subclass this, annotate options, and define Avalanche's hooks.

    What must reach the next school goes in `state`, as tensors and JSON values by name. What is
    needed within one school goes in `scratch`, which is emptied when that school ends.
    """

    keeps_student_data: ClassVar[bool] = False
    """Whether `state` holds students' responses."""
    idle_on_first_school: ClassVar[bool] = False
    """A promise that nothing but `after_training_exp` matters on the first school. That school
    is then trained once for all the methods that promise it. A subclass must repeat it."""
    regime: ClassVar[Regime] = "sequential"
    template: ClassVar[type | None] = None
    """A subclass of `SchoolTrainer` to train with, for a method that changes the loop itself."""
    Options: ClassVar[type[BaseModel]] = create_model("Options", __config__=_OPTIONS)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        require_known_hooks(cls)
        fields: dict[str, Any] = {}
        inherited = cls.Options.model_fields
        annotations = inspect.get_annotations(cls, eval_str=True)
        for name, value in list(vars(cls).items()):
            if name in ("state", "scratch"):
                raise KtbenchError(f"{cls.__name__}.{name} hides the method's own: rename it.")
            if name in annotations and not hasattr(Method, name) and not name.startswith("_"):
                if get_origin(annotations[name]) is not ClassVar:
                    fields[name] = (annotations[name], value)
            elif name in inherited:
                fields[name] = (inherited[name].rebuild_annotation(), value)
            elif isinstance(value, FieldInfo):
                raise KtbenchError(
                    f"The option {cls.__name__}.{name} needs a type: `{name}: float`."
                )
            elif not hasattr(Method, name):
                _require_no_near_miss(cls, name, _DECLARATIONS)
        try:
            cls.Options = create_model("Options", __base__=cls.Options, **fields)
        except PydanticSchemaGenerationError as error:
            raise KtbenchError(
                f"Every annotated attribute of {cls.__name__} is an option, so it must be a "
                "number, text or a choice. Keep tensors in self.state, and mark constants with "
                "ClassVar."
            ) from error

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.__dict__.update(validated(self.Options, options, "option"))
        self.state: dict[str, Any] = {}
        self.scratch: dict[str, Any] = {}


_CLOSE = 0.88
_DECLARATIONS = ("keeps_student_data", "idle_on_first_school")


def require_known_hooks(plugin: type) -> None:
    """Avalanche never calls a misspelt hook, and the method would silently be naive."""
    inherited = {name for base in plugin.__mro__[1:] for name in vars(base)}
    # A template's hooks are a plugin's, with a leading underscore.
    hooks = {f"_{name}" for name in HOOKS} if "_before_training_exp" in inherited else HOOKS
    for name, value in vars(plugin).items():
        if inspect.isfunction(value) and name not in hooks and name not in inherited:
            if name.startswith(("before", "after")):
                raise unknown_name(f"hook in {plugin.__name__}:", name, hooks)
            # A name close to one that the class also defines is that one's helper.
            public = {each for each in inherited if not each.startswith("_")}
            if not get_close_matches(name, vars(plugin).keys() & (public | hooks), 1, _CLOSE):
                _require_no_near_miss(plugin, name, public | hooks)


def _require_no_near_miss(owner: type, name: str, known: Any) -> None:
    if close := get_close_matches(name, known, 1, _CLOSE):
        raise KtbenchError(f"{owner.__name__}.{name} looks misspelt. Did you mean {close[0]!r}?")


def search_spaces(method: type[Method]) -> dict[str, SearchSpace]:
    fields = method.Options.model_fields.items()
    return {
        name: space for name, field in fields for space in field.metadata
        if isinstance(space, SearchSpace)
    }  # fmt: skip
