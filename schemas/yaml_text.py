"""YAML as study files and catalogs are read."""

import yaml


def load_yaml(text: str | bytes) -> object:
    """Refuses a repeated key, of which YAML would keep the last without a word."""
    _check_keys(yaml.compose(text, yaml.SafeLoader), set())
    return yaml.safe_load(text)


def _check_keys(node: yaml.Node | None, visited: set[yaml.Node]) -> None:
    if not isinstance(node, yaml.CollectionNode) or node in visited:  # An alias repeats a node.
        return
    visited.add(node)
    keys = set()
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            if isinstance(key.value, str):
                if key.value in keys:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
                keys.add(key.value)
        _check_keys(child, visited)
