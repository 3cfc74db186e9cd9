"""Other packages' additions, which they announce in an entry-point group."""

from __future__ import annotations

from functools import cache

from fissile.errors import UnsupportedError

GROUP = "fissile.extensions"


@cache
def load_plugins() -> None:
    """Imports each module of the group, which registers what it adds through `fissile.extend`."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=GROUP):
        try:
            entry.load()
        except Exception as error:
            raise UnsupportedError(
                f"the extension {entry.name!r} ({entry.value}) cannot be loaded: {error!r}\n"
                "  repair or uninstall the package that provides it"
            ) from error
