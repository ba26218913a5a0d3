"""Write a cluster as a file that a person can read and edit, and that `load_cluster` reads back."""

from collections.abc import Iterator, Mapping

from costmodel.cluster import Cluster
from costmodel.cluster_keys import DEVICE_KEYS, FORMAT, LINK_KEYS, TOP_KEYS, Key, quoted

_COMMENT_COLUMN = 34


def cluster_text(cluster: Cluster, heading: str = "") -> str:
    """Every figure is written out, to four digits. `heading` becomes a comment."""
    comments = ("".join(filter(str.isprintable, line)) for line in heading.splitlines())
    lines = [f"# {comment}".rstrip() for comment in comments]
    lines += _lines("", TOP_KEYS, vars(cluster) | {"format": FORMAT})
    lines += ["", "[device]", *['preset = "cpu"'] * (cluster.device.kind == "cpu")]
    lines += _lines("device", DEVICE_KEYS, vars(cluster.device))
    for table, link in ("intra_node", cluster.intra_node), ("inter_node", cluster.inter_node):
        if link:
            lines += ["", f"[{table}]", *_lines(table, LINK_KEYS, vars(link))]
    return "\n".join(lines) + "\n"


def _lines(table: str, keys: Mapping[str, Key], fields: Mapping[str, object]) -> Iterator[str]:
    subtables = []
    for name, key in keys.items():
        value, show = fields[key.field], key.codec.show
        if not isinstance(value, tuple):
            yield _explained(f"{name} = {show(value)}", key)
            continue
        shown = {entry: show(held) for entry, held in value}
        if shown.keys() == set(key.entries or ()) and len(set(shown.values())) == 1:
            yield _explained(f"{name} = {shown.popitem()[1]}", key)
        elif shown:
            subtables += ["", _explained(f"[{table}.{name}]", key)]
            subtables += [f"{_bare(entry)} = {text}" for entry, text in shown.items()]
    yield from subtables


def _explained(line: str, key: Key) -> str:
    return f"{line:{_COMMENT_COLUMN}} # {key.meaning}" if key.meaning else line


def _bare(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else quoted(name)
