"""The one reader of YAML. It builds mappings, lists and text, and never an object that a tag names."""

from typing import Any

import yaml

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_VALUES

_MOST_NODES = 5 * MAX_VALUES


class YamlDocument:
    """A file's mapping. Each value keeps its text, which YAML's own typing would change: 010 to 8, or 0.10 to 0.1."""

    def __init__(self, text: str, origin: str, *, follow_tags: bool = False) -> None:
        """With `follow_tags`, a value such as `!!float 5e8` has its type, and an unknown tag is an error."""
        self.repeats: list[tuple[str, str, bool]] = []
        """The place and name of each key that its mapping already had, and whether its value differs."""
        self._origin, self._follow_tags, self._merged = origin, follow_tags, 0
        self._built: dict[yaml.Node, Any] = {}
        self._places: dict[int, dict[str, str]] = {}
        try:
            root = yaml.compose(text, yaml.BaseLoader)
            if root and _size(root, {}) > _MOST_NODES:
                raise InputError(f"{origin} has aliases that repeat its values beyond the limit of {_MOST_NODES:,}.")
            self.content: dict[str, Any] = self._build(root) if isinstance(root, yaml.MappingNode) else {}
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
        except yaml.YAMLError as error:
            raise InputError(f"{origin} is not YAML text: {str(error).splitlines()[0]}. Save it as UTF-8.") from None
        except (ValueError, LookupError, AttributeError):
            raise InputError(f"{origin} has a value that is not of the type that its tag names.") from None
        except RecursionError:
            raise InputError(f"{origin} is nested too deeply. Is it the right file?") from None

    def place(self, mapping: object, key: str) -> str:
        """The file and line of a key in one of this document's mappings."""
        return self._places[id(mapping)][key]

    def _build(self, node: yaml.Node) -> Any:
        """A node is built once, however many aliases name it."""
        if self._follow_tags and node.tag.removeprefix("tag:yaml.org,2002:") not in ("map", "seq", "str"):
            return yaml.SafeLoader("").construct_object(node)
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if node not in self._built:
            if isinstance(node, yaml.MappingNode):
                self._fill(self._built.setdefault(node, {}), node)
            else:
                self._built.setdefault(node, []).extend(map(self._build, node.value))
        return self._built[node]

    def _fill(self, mapping: dict[str, Any], node: yaml.MappingNode) -> None:
        places = self._places[id(mapping)] = {}
        own: dict[str, tuple[str, yaml.Node]] = {}
        for key, value in node.value:
            place = f"{self._origin}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: expected one `name: value` a line, with a plain space after the colon.")
            if key.value == "<<":
                for base in map(self._build, value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]):
                    self._merged += len(base) if isinstance(base, dict) else MAX_VALUES
                    if self._merged >= MAX_VALUES:
                        raise InputError(f"{place}: `<<` takes mappings, of fewer than {MAX_VALUES:,} keys in all.")
                    mapping |= base
                    places |= self._places[id(base)]
                continue
            if key.value in own:
                earlier = own.pop(key.value)[1]
                self.repeats.append((place, key.value, earlier is not value and _texts(earlier) != _texts(value)))
            own[key.value] = place, value
        # As on a command line, the last mention of a key gives its position.
        for name, (place, value) in own.items():
            mapping.pop(name, None)
            mapping[name], places[name] = self._build(value), place


def _size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """The values under a node, with its aliases written out. There is no end to those of a node that holds itself."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in known:
        known[node] = _MOST_NODES
        children = node.value
        if isinstance(node, yaml.MappingNode):
            # A mapping that is merged twice gives its keys once.
            merged = (
                value.value if value.id == "sequence" else [value] for key, value in children if key.value == "<<"
            )
            children = [*(value for key, value in children if key.value != "<<"), *set().union(*merged)]
        known[node] = 1 + sum(_size(child, known) for child in children)
    return known[node]


def _texts(node: yaml.Node) -> object:
    return [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value
