"""What an env's past episodes tell about which of its attributes can safely come back."""

from typing import Any

_ABSENT = object()


class AttributeHistory:
    """It sees the attributes that have changed, and the ids of those that cannot be stored."""

    def __init__(self, opaque: dict[str, int]) -> None:
        self._values: dict[str, Any] = {}
        self._opaque = opaque
        self._has_seen_an_episode = False
        self._has_seen_a_reset = False
        self._always_replaced: set[str] = set()
        self._companions: dict[str, set[str]] = {}
        """For each attribute: the opaque ones that were replaced in every episode in which it changed."""

    def note_episode(self, values: dict[str, Any], opaque: dict[str, int]) -> None:
        replaced = self._replaced(opaque)
        self._companions |= self._companions_now(values, replaced)
        self._always_replaced = self._always(replaced)
        self._has_seen_a_reset = self._has_seen_an_episode
        self._has_seen_an_episode = True
        self._values, self._opaque = values, opaque

    def tied(self, values: dict[str, Any], opaque: dict[str, int]) -> list[str]:
        """Those that only ever changed with something that is replaced now and then, and cannot be stored.

        A cache's key, or a flag that a file is open, must not come back without the data or the file.
        """
        replaced = self._replaced(opaque)
        companions = self._companions | self._companions_now(values, replaced)
        always = self._always(replaced)
        return [key for key, others in companions.items() if others - always]

    def untie(self, keys: set[str]) -> None:
        """For those that an earlier process has seen change by themselves."""
        self._companions |= {key: set() for key in keys}

    def _always(self, replaced: set[str]) -> set[str]:
        """Those that every reset has replaced. The first came before anything was noted."""
        if not self._has_seen_an_episode:
            return set()
        return self._always_replaced & replaced if self._has_seen_a_reset else replaced

    def _replaced(self, opaque: dict[str, int]) -> set[str]:
        return {key for key, identity in opaque.items() if self._opaque.get(key) != identity}

    def _companions_now(self, values: dict[str, Any], replaced: set[str]) -> dict[str, set[str]]:
        changed = [key for key, value in values.items() if self._values.get(key, _ABSENT) != value]
        return {key: self._companions.get(key, replaced) & replaced for key in changed}
